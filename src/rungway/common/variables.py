"""The environment variables that a trial inherits. A spec must ask for any other by name."""

import re

# What programs need to find their libraries, devices and networks.
_NAMES = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TZ", "TMPDIR", "VIRTUAL_ENV"),
    *("CONDA_PREFIX", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("HF_HOME", "TORCH_HOME", "DO_NOT_TRACK", "MPLBACKEND"),
    *("JAVA_HOME", "SPARK_HOME", "SPARK_CONF_DIR", "SPARK_LOCAL_IP", "HADOOP_CONF_DIR"),
    # Triton, torch.compile and extensions compile code while a trial runs.
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CPATH", "LIBRARY_PATH"),
    *("C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "CUDACXX", "CUDAHOSTCXX", "MAX_JOBS"),
)
_PREFIXES = (
    *("LC_", "XDG_", "CUDA_", "NVIDIA_", "NCCL_", "GLOO_", "ROCR_", "HIP_", "PYTORCH_"),
    *("OPENBLAS_", "MKL_", "HF_HUB_"),
    *("CUDNN_", "CUBLASLT_", "CUFILE_", "NVCC_", "NVSHMEM_", "NVTE_", "CUPY_", "NUMBA_"),
    *("ROCM_", "HSA_", "MIOPEN_", "RCCL_", "TORCHDYNAMO_"),
    *("UCX_", "UCC_", "OFI_NCCL_", "SHARP_", "IBV_", "RDMAV_", "MLX5_"),
)
TRACKER_PREFIXES = ("WANDB_", "MLFLOW_", "COMET_", "NEPTUNE_", "CLEARML_", "AIM_", "TRACKIO_")
# These libraries keep credentials under the same prefix as their settings.
_LIBRARY_PREFIXES = (
    *TRACKER_PREFIXES,
    *("HF_", "TRANSFORMERS_", "TOKENIZERS_", "HYDRA_", "UV_", "KERAS_", "TF_", "JAX_", "XLA_"),
    *("PYSPARK_", "MODIN_"),
    *("TORCH_", "TORCHINDUCTOR_", "TRITON_", "CUBLAS_", "FI_"),
)
_CREDENTIAL = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?|AUTH)(_|$)")


def is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name))


def is_for_a_library(name: str) -> bool:
    return name.startswith(_LIBRARY_PREFIXES)


def is_inherited(name: str) -> bool:
    is_setting = is_for_a_library(name) and not is_credential(name)
    return is_setting or name in _NAMES or name.startswith(_PREFIXES)

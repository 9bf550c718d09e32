# One image for the service, the storage and Ray's nodes. Add what your trials import to it.
# Ray refuses a node whose Python has another patch version, so that is pinned.
FROM python:3.11.13-slim-bookworm

# Triton needs a C compiler, torch.compile on a CPU a C++ one, and KubeRay's own probes wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends dataset-fashion-mnist g++ wget \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /opt/rungway/
# The default build of torch is for CUDA 13. Older drivers and GPUs need the index of another build.
ARG TORCH_INDEX_URL=
RUN pip install --no-cache-dir --constraint /opt/rungway/constraints.txt \
    ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
COPY . /opt/rungway
# Those probes also need the HTTP agent of ray[default].
RUN pip install --no-cache-dir --constraint /opt/rungway/constraints.txt \
    '/opt/rungway[torch,finetune,rl,s3,tables,uv]' 'ray[default]'

COPY --from=chrislusf/seaweedfs:4.18 /usr/bin/weed /usr/local/bin/

RUN useradd --create-home --uid 1000 rungway && install -d -o rungway /data /files
USER rungway
WORKDIR /home/rungway

# Without this file, a Ray head calls cloud metadata addresses even with usage reports off.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0

EXPOSE 8642
CMD ["rungway", "serve", "--host", "0.0.0.0"]

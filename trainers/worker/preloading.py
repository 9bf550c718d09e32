"""Choosing the modules that a worker can import early without changing how a trial behaves."""

import ast
import contextlib
import re
import sys
from collections.abc import Iterator

from rungway.common import archive
from rungway.trainers.common.spec import WorkerSpec

TORCH = ["torch", "torch._dynamo"]  # Every optimizer imports the second.

_BUILT_ON_TORCH = {"torch", "lightning", "pytorch_lightning", "torchvision", "timm", "peft", "trl"}
_IMPORTED_BY_TORCH = {"torch", "numpy", "sympy", "mpmath", "tqdm", "dill", "yaml", "triton"}
_READ_AT_START = re.compile(
    r"\b(PYTHON\w+|PATH|HOME|LANG|TZ|TMPDIR|\w+_NUM_THREADS|(PY)?TORCH\w+"
    r"|(LD|DYLD|LC|MALLOC|OMP|GOMP|KMP|MKL|OPENBLAS|NPY|NUMPY|ATEN|DNNL|ONEDNN|TRITON|TQDM)_\w+)\b"
)
_SET_BY_CODE = re.compile(rf"environ(\[|\.setdefault\(|\.update\()[^\n]*{_READ_AT_START.pattern}")


def is_read_at_start(variable: str) -> bool:
    """Whether Python, torch or NumPy may read this variable while they load."""
    return bool(_READ_AT_START.fullmatch(variable))


def preloads_for(spec: WorkerSpec, code: bytes | None) -> list[str]:
    """Return the modules that a worker for this spec can import before it is launched."""
    trial = spec.trial
    if spec.packages:  # They may bring other versions.
        return []
    if kind := trial.recipe_kind:
        return kind.preloads(trial.recipe)
    return TORCH if trial.function and code and _may_preload_torch(trial.function, code) else []


def _may_preload_torch(function: str, code: bytes) -> bool:
    """Whether the code imports torch, and does nothing that must come before that import."""
    files = {
        name.removeprefix("src/").removesuffix("/__init__.py").removesuffix(".py"): content
        for name, content in archive.read(code, (".py", ".pkl"))
    }
    tops = {name.partition("/")[0] for name in files}
    if tops & (_IMPORTED_BY_TORCH | sys.stdlib_module_names):
        return False  # The user's module of that name would be hidden by the one already loaded.
    entry = function.partition(":")[0].replace(".", "/")
    if sent := files.get(f"{entry}.pkl"):
        return b"torch" in sent and b"environ" not in sent
    waiting, seen = list(_with_packages(entry)), set()
    while waiting:
        if (module := waiting.pop()) not in seen and module in files:
            source = files[module].decode(errors="replace")
            if _SET_BY_CODE.search(source):
                return False
            waiting += _imported_by(module, files[module], in_functions=module == entry)
        seen.add(module)
    return bool(seen & _BUILT_ON_TORCH or seen & {"rungway/lightning", "rungway/huggingface"})


def _with_packages(module: str) -> Iterator[str]:
    parts = module.split("/")
    return ("/".join(parts[:count]) for count in range(1, len(parts) + 1))


def _statements(node: ast.AST, in_functions: bool) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if in_functions or not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield child
            yield from _statements(child, in_functions)


def _imported_by(module: str, source: bytes, in_functions: bool) -> Iterator[str]:
    """Yield the modules that a source file imports.

    Imports inside functions may never run, so they count only with `in_functions`.
    """
    with contextlib.suppress(
        SyntaxError, ValueError, RecursionError
    ):  # Loading the module reports it.
        for node in _statements(ast.parse(source), in_functions):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                # For a package's own file the first base is right, and for a module the second.
                parts, level = module.split("/"), node.level
                bases = [parts[: len(parts) - level + 1], parts[:-level]] if level else [[]]
                homes = [".".join([*base, *filter(None, [node.module])]) for base in bases]
                names = [f"{home}.{alias.name}" for home in homes for alias in node.names]
            else:
                continue
            for name in names:
                yield from _with_packages(name.replace(".", "/"))

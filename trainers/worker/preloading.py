"""What a worker process may import before it has its code, so that it changes nothing."""

import ast
import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from rungway.common import archive
from rungway.common.trial_kinds import kind_of

TORCH = ["torch", "torch._dynamo"]  # Every optimizer imports the second.

_BUILT_ON_TORCH = {"torch", "lightning", "pytorch_lightning", "torchvision", "timm", "peft", "trl"}
_IMPORTED_BY_TORCH = {"torch", "numpy", "sympy", "mpmath", "tqdm", "dill", "yaml", "triton"}
_READ_AT_START = re.compile(
    r"\b(PYTHON\w+|PATH|HOME|LANG|TZ|TMPDIR|\w+_NUM_THREADS|(PY)?TORCH\w+"
    r"|(LD|DYLD|LC|MALLOC|OMP|GOMP|KMP|MKL|OPENBLAS|NPY|NUMPY|ATEN|DNNL|ONEDNN|TRITON|TQDM)_\w+)\b"
)
_SET_BY_CODE = re.compile(rf"environ(\[|\.setdefault\(|\.update\()[^\n]*{_READ_AT_START.pattern}")


def is_read_at_start(variable: str) -> bool:
    """Whether Python, torch or NumPy may read it as they load."""
    return bool(_READ_AT_START.fullmatch(variable))


def preloads_for(spec: Mapping[str, Any], code: bytes | None) -> list[str]:
    match kind_of(spec["trial"]):
        case "supervised":
            is_digits = spec["trial"]["recipe"]["data"] == "digits"
            return ["rungway.trainers.packs.packer"] + ["sklearn.datasets"] * is_digits
        case "impala":
            return ["rungway.trainers.recipes.impala.training"]
        case "function" if code:
            return TORCH if _may_preload_torch(spec["trial"]["function"], code) else []
    return []


def _may_preload_torch(function: str, code: bytes) -> bool:
    """Whether the code imports torch, and does nothing that would have to come first."""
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
    """The modules that it imports. A helper's function may never run, so those can be left out."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):  # Loading it will say so.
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

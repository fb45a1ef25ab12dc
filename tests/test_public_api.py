"""The public interface: its docstrings, and its compatibility with the released manual."""

import inspect
import pkgutil
import re
from pathlib import Path

RELEASED_API_PATH = Path(__file__).parent / "reference" / "released_api.txt"
REFERENCE_PATH = Path(__file__).parents[1] / "docs" / "reference.rst"


def test_released_names_resolve_and_keep_their_parameters():
    lines = RELEASED_API_PATH.read_text("utf-8").splitlines()
    entries = [line.split() for line in lines if not line.startswith("#")]
    assert len(entries) > 400
    changed_signatures = {}
    for qualified_name, *expected in entries:
        target = pkgutil.resolve_name(qualified_name)
        if expected:
            actual = [name for name in inspect.signature(target).parameters if name in expected]
            if actual != expected:
                changed_signatures[qualified_name] = actual
    assert changed_signatures == {}


def iterate_public_callables():
    reference = REFERENCE_PATH.read_text("utf-8")
    for kind, path in re.findall(r"auto(module|class):: (\S+)", reference):
        module_name = path if kind == "module" else path.rpartition(".")[0]
        module = pkgutil.resolve_name(module_name)
        for name in module.__all__ if kind == "module" else [path.rpartition(".")[2]]:
            target = getattr(module, name)
            if inspect.isclass(target) or inspect.isroutine(target):
                yield f"{module_name}.{name}", target
            if inspect.isclass(target):
                for method_name, method in inspect.getmembers(target, callable):
                    is_ours = (getattr(method, "__module__", None) or "").startswith("priorfit")
                    if is_ours and inspect.isroutine(method) and not method_name.startswith("_"):
                        yield f"{module_name}.{name}.{method_name}", method


def list_required_sections(target):
    if inspect.isclass(target) and (inspect.isabstract(target) or issubclass(target, Exception)):
        return ["Examples"]
    signature = inspect.signature(target)
    has_parameters = bool(signature.parameters.keys() - {"self"})
    has_result = not inspect.isclass(target) and signature.return_annotation not in (None, "None")
    return [
        "Examples",
        *["Parameters|Attributes"] * has_parameters,
        *["Returns|Yields"] * has_result,
    ]


def test_public_callables_have_numpy_docstring_sections():
    callables = dict(iterate_public_callables())
    assert len(callables) > 400
    missing_sections = [
        (name, section)
        for name, target in callables.items()
        for section in list_required_sections(target)
        if not re.search(rf"^({section})\n-+$", inspect.getdoc(target) or "", re.M)
    ]
    assert missing_sections == []

"""Only private_api/ uses a framework's private API, and each of its entry points has a test."""

import ast
import re
from pathlib import Path

import keras
import pytest

PROJECT = Path(__file__).parents[2]
PRIVATE_API = PROJECT / "ordpool_keras/private_api"
PRIVATE_MODULE = re.compile(
    r"keras\.src\b|(tensorflow|tf)\.(python|__internal__)\b|jax\.interpreters\b"
    r"|(keras|tensorflow|tf|jax|jaxlib|torch|mlx)(\.\w+)*\._[^_]"
)
NAMEDTUPLE_MEMBERS = {"_asdict", "_fields", "_make", "_replace"}  # Public despite the underscore.
KERAS_BASES = keras.Sequential, keras.Optimizer, keras.Loss, keras.Metric, keras.callbacks.Callback

pytestmark = pytest.mark.tensorflow  # The result does not depend on the backend.


def is_private(name):
    return bool(re.fullmatch(r"_[a-zA-Z]\w*", name)) and name not in NAMEDTUPLE_MEMBERS


def list_member_names(tree):
    """Yields the names that the classes in `tree` define, or assign to `self`."""
    for definition in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for member in definition.body:
            targets = getattr(member, "targets", [getattr(member, "target", member)])
            yield from (getattr(target, "name", getattr(target, "id", "")) for target in targets)
        for node in ast.walk(definition):
            is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_stored and ast.unparse(node.value) == "self":
                yield node.attr


def find_private_uses(tree, own_names):
    """Yields private modules, and private attributes that are Keras' or not in `own_names`."""
    attributes = set(list_member_names(tree))
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from filter(PRIVATE_MODULE.match, (alias.name for alias in aliases))
            case ast.ImportFrom(module=module, names=aliases):
                yield from filter(PRIVATE_MODULE.match, (f"{module}.{a.name}" for a in aliases))
            case ast.Attribute(attr=name):
                attributes.add(name)
                yield from filter(PRIVATE_MODULE.match, [ast.unparse(node)])
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                args=[_, ast.Constant(value=name), *_],
            ):
                attributes.add(name)
    for name in filter(is_private, attributes):
        if name not in own_names or any(hasattr(base, name) for base in KERAS_BASES):
            yield name


def test_other_modules_use_no_private_api():
    paths = [path for path in PROJECT.glob("ordpool_*/**/*.py") if path.parent != PRIVATE_API]
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}
    own_names = {name for tree in trees.values() for name in list_member_names(tree)}
    uses = [(path, use) for path in paths for use in find_private_uses(trees[path], own_names)]
    assert paths and uses == []


@pytest.mark.parametrize(
    "source",
    [
        "import keras.src.backend",
        "from keras import src",
        "from tensorflow.python.eager import context",
        "from jax._src import core",
        "tf.__internal__.dispatch",
        "torch._C",
        "layer._inbound_nodes = []",
        "getattr(x, '_keras_mask', None)",
        "class Model(keras.Model):\n    def _flatten_layers(self): ...",
    ],
)
def test_private_use_is_detected(source):
    tree = ast.parse(source)
    assert list(find_private_uses(tree, set(list_member_names(tree))))


def test_each_entry_point_has_a_guarding_test():
    """Functions that another one in private_api/ calls are guarded by the caller's test."""
    paths = [*PRIVATE_API.glob("*.py"), *Path(__file__).parent.glob("test_*.py")]
    text = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    modules = "\n".join(path.read_text(encoding="utf-8") for path in PRIVATE_API.glob("*.py"))
    names = re.findall(r"^(?:def|class) ([^_]\w*)", modules, re.MULTILINE)
    assert names and [name for name in names if len(re.findall(rf"\b{name}\b", text)) < 2] == []

"""Copies a model with its class, state and compilation, or raises."""

import contextlib
import copy as copy_module
import inspect
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import keras

from ordpool_keras.models.swap.layer_types import is_builtin, is_plain_graph, is_pooling
from ordpool_keras.private_api.compilation import (
    copy_weight_decay_exclusions,
    get_compile_arguments,
)
from ordpool_keras.private_api.history import get_producer
from ordpool_keras.private_api.layer_graph import copy_layer_shallowly, list_sublayers

VariablePairs = Sequence[tuple[keras.Variable, keras.Variable]]


def copy_model(model: keras.Model, sample_inputs: Any) -> keras.Model:
    """Returns an uncompiled copy that shares no pooling layer and no weight that can train."""
    flags = _get_trainable_flags(model)
    try:
        copy = _ArchitectureCopier().copy_layer(model)
        check_independence(model, list_sublayers(copy))
        if not copy.built and sample_inputs is None:
            copy.build_from_config(model.get_build_config())
        if sample_inputs is not None and _get_structure(copy) != _get_structure(model):
            copy.predict(sample_inputs, verbose=0)
        check_independence(model, list_sublayers(copy))  # `build` can attach layers too.
    finally:
        if flags != _get_trainable_flags(model):  # A constructor froze a layer that it shares.
            _set_trainable_flags(model, flags)
    _copy_state(model, copy)
    _set_trainable_flags(copy, flags)
    return copy


def check_independence(model: keras.Model, operations: Collection[Any]) -> None:
    """Raises if swapping or training `operations`, which belong to a copy, could change `model`."""
    layers = list_sublayers(model)
    weight_ids = {id(x) for x in model.weights} - {
        id(x) for layer in layers if _is_builtin_preprocessing(layer) for x in layer.weights
    }
    shared = [x.name for x in layers if is_pooling(x) and x in operations]
    shared += [
        weight.path
        for operation in operations
        for weight in getattr(operation, "weights", ())
        if id(weight) in weight_ids
    ]
    if shared:
        raise ValueError(
            f"A copy of {model.name!r} would share {list(dict.fromkeys(shared))[:3]} with it, "
            "because a custom layer takes layers or variables from an enclosing scope. Create "
            "them in its `__init__`, or pass layers to `__init__` and return them from "
            f"`get_config`. Received: model={model!r}"
        )


def copy_compilation(model: keras.Model, copy: keras.Model, variable_pairs: VariablePairs) -> None:
    """Compiles `copy` like `model`, with a new optimizer that does not decay rank weights."""
    if not model.compiled:
        return
    arguments, config = get_compile_arguments(model), model.get_compile_config()
    with _create_object_scope(keras.tree.flatten(arguments)):
        if _has_compatible_compile_override(copy, arguments):
            copy.compile(**keras.saving.deserialize_keras_object(config))
            if copy.optimizer is not None:
                copy.optimizer.build(copy.trainable_variables)
        else:
            copy.compile_from_config(config)
    for source, target in zip(_list_optimizers(model), _list_optimizers(copy), strict=False):
        copy_weight_decay_exclusions(source, target, variable_pairs, "rank_weights")


class _ArchitectureCopier:
    """Copies each layer once, so that layers shared within the model stay shared."""

    def __init__(self) -> None:
        self._copies: dict[Any, Any] = {}

    def copy_layer(self, layer: Any) -> Any:
        if layer not in self._copies:
            self._copies[layer] = self._create_copy(layer)
        return self._copies[layer]

    def _create_copy(self, layer: Any) -> Any:
        if is_plain_graph(layer):
            inputs = None
            if not isinstance(layer, keras.Sequential):
                inputs = keras.tree.map_structure(_copy_input, layer.input)
            with _hide_compilation(layer):
                return keras.models.clone_model(layer, inputs, clone_function=self.copy_layer)
        if isinstance(layer, keras.layers.Lambda):  # Its config would lose the function's globals.
            return copy_layer_shallowly(layer)
        sublayers = list_sublayers(layer) if isinstance(layer, keras.Layer) else []
        functions = [x for y in sublayers for x in vars(y).values() if inspect.isfunction(x)]
        try:
            with _create_object_scope([*sublayers, *functions]):
                copy = self._copy_from_config(type(layer), layer.get_config())
        except (NotImplementedError, TypeError, ValueError) as error:
            if hasattr(layer, "adapt"):
                return layer  # `check_independence` rejects it unless it is preprocessing.
            raise ValueError(
                f"Cannot copy {layer.name!r}: `{type(layer).__name__}.from_config(get_config())` "
                f"fails, as loading a saved model would. {error}"
            ) from error
        if sublayers:  # Building the copy may need the adapted values.
            for source, target in zip(sublayers, list_sublayers(copy), strict=False):
                _copy_adapted_attributes(source, target)
        return copy

    def _copy_from_config(self, layer_class: Any, config: dict[str, Any]) -> Any:
        arguments = {name: self._copy_argument(value) for name, value in config.items()}
        try:
            return layer_class.from_config(arguments)
        except TypeError:  # `from_config` may expect layers in the form that a saved file has.
            return layer_class.from_config(keras.saving.serialize_keras_object(config))

    def _copy_argument(self, argument: Any) -> Any:
        """Copies the layers that `get_config` returns unserialized."""
        if isinstance(argument, keras.Layer):
            copy = self.copy_layer(argument)
            if argument.built and not copy.built and (config := argument.get_build_config()):
                copy.build_from_config(config)
            return copy
        if any(isinstance(x, keras.Layer) for x in keras.tree.flatten(argument)):
            return keras.tree.map_structure(self._copy_argument, argument)
        return argument


def _copy_input(tensor: keras.KerasTensor) -> keras.KerasTensor:
    """`clone_model` would rename the input layer, and drop `optional` and `sparse`."""
    return keras.layers.InputLayer.from_config(get_producer(tensor)[0].get_config()).output


def _copy_state(model: keras.Model, copy: keras.Model) -> None:
    sources, targets = _list_computing_layers(model), _list_computing_layers(copy)
    if _get_structure(copy) != _get_structure(model):
        raise ValueError(
            f"A copy of {model.name!r} from its config has other layers or weights: "
            f"{len(copy.weights)} weights in {len(targets)} layers, not {len(model.weights)} in "
            f"{len(sources)}. If they are built on their first call, pass `sample_inputs`."
        )
    for source, target in zip(sources, targets, strict=True):
        if target is not source:
            target.name = source.name  # A custom class generates new names for its layers.
            _copy_adapted_attributes(source, target)
            _copy_saved_state(source, target)


def _list_computing_layers(model: keras.Model) -> list[keras.Layer]:
    """A nested model can share an `InputLayer` with its parent, while a clone has its own."""
    return [x for x in list_sublayers(model) if not isinstance(x, keras.layers.InputLayer)]


def _get_structure(model: keras.Model) -> tuple[int, list[tuple[int, ...]]]:
    return len(_list_computing_layers(model)), [tuple(x.shape) for x in model.weights]


def _copy_saved_state(source: keras.Layer, target: keras.Layer) -> None:
    """Saves and loads, which includes statistics and vocabularies."""
    store: dict[str, Any] = {}
    source.save_own_variables(store)
    # JAX would let the two share a buffer, which a training step of either then donates.
    values = {key: keras.ops.convert_to_numpy(value).copy() for key, value in store.items()}
    target.load_own_variables(values)
    if hasattr(source, "save_assets"):
        with tempfile.TemporaryDirectory() as directory:
            source.save_assets(directory)
            target.load_assets(directory)


def _copy_adapted_attributes(source: keras.Layer, target: keras.Layer) -> None:
    """A custom `adapt` may store its results in attributes that the config omits."""
    has_custom_adapt = hasattr(source, "adapt") and not is_builtin(source.adapt)
    if not has_custom_adapt or type(target) is not type(source) or target is source:
        return
    keras_types = (keras.Variable, keras.random.SeedGenerator, keras.KerasTensor)
    for name in vars(source).keys() - vars(keras.Layer(name="base")).keys():
        value = vars(source)[name]
        if not any(callable(x) or isinstance(x, keras_types) for x in keras.tree.flatten(value)):
            setattr(target, name, keras.tree.map_structure(copy_module.deepcopy, value))


def _is_builtin_preprocessing(layer: keras.Layer) -> bool:
    return is_builtin(type(layer)) and hasattr(layer, "adapt")


def _get_trainable_flags(model: keras.Model) -> list[bool]:
    return [x.trainable for x in (*_list_computing_layers(model), *model.weights)]


def _set_trainable_flags(model: keras.Model, flags: Sequence[bool]) -> None:
    # In pre-order, because each setter overwrites the flags of the layers and weights inside.
    for item, flag in zip((*_list_computing_layers(model), *model.weights), flags, strict=True):
        item.trainable = flag


@contextlib.contextmanager
def _hide_compilation(model: keras.Model) -> Iterator[None]:
    """`clone_model` would compile, and build the optimizer without the new weights."""
    compiled, model.compiled = model.compiled, False
    try:
        yield
    finally:
        model.compiled = compiled


def _create_object_scope(objects: Iterable[Any]) -> keras.saving.CustomObjectScope:
    """Configs name classes and functions that the user may not have registered."""
    definitions = [x if inspect.isfunction(x) else type(x) for x in objects]
    definitions = [getattr(x, "original_class", x) for x in definitions]  # If already swapped.
    custom = [x for x in definitions if not x.__module__.startswith(("keras.", "builtins"))]
    return keras.saving.CustomObjectScope({x.__name__: x for x in custom})


def _has_compatible_compile_override(model: keras.Model, arguments: Collection[str]) -> bool:
    """Keras skips `compile_from_config` if `compile` is overridden, even just for its defaults."""
    model_class = type(model)
    parameters = inspect.signature(model.compile).parameters.values()
    return (
        model_class.compile is not keras.Model.compile
        and model_class.compile_from_config is keras.Model.compile_from_config
        and any(x.kind is x.VAR_KEYWORD for x in parameters)
        and all(
            x.name in arguments or x.kind in (x.VAR_KEYWORD, x.VAR_POSITIONAL) for x in parameters
        )
    )


def _list_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Returns the optimizers that update weights, without loss scaling and other wrappers."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return [] if optimizer is None else getattr(optimizer, "optimizers", [optimizer])

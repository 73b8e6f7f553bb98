"""Every form of every layer on NaN, infinities and signed zeros, with and without the plug-in."""

import pytest
from ai_edge_litert import schema_py_generated as schema

import ordpool_keras as opk
from ordpool_keras.export.litert import flatbuffer, metadata
from tests.deployment.edge_values import build_edge_model
from tests.export.support import FORMATS, run_file

# Options that are empty, or that repeat the types, shapes or number of the operator's tensors.
REDUNDANT_OPTIONS = (
    *(schema.CastOptionsT, schema.ShapeOptionsT, schema.ReshapeOptionsT),
    *(schema.SplitOptionsT, schema.SplitVOptionsT),
)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("sizes", ["unknown batch", "unknown"])
@pytest.mark.integration
def test_edge_values(format, sizes, tmp_path):
    edges, path = build_edge_model(sizes), tmp_path / "model"
    opk.export.export_model(edges.model, path, format)
    edges.assert_equal(run_file(path, format, edges.inputs, 0, use_plugin=False), edges.outputs)
    edges.assert_equal(run_file(path, format, edges.inputs, len(edges.cases)), edges.outputs)
    if format == "litert":
        assert_fingerprint_covers_options(flatbuffer.parse_model(path.read_bytes()))


def assert_fingerprint_covers_options(model):
    for operator in model.subgraphs[0].operators:
        options = operator.builtinOptions
        if options and not isinstance(options, REDUNDANT_OPTIONS):
            code = flatbuffer.get_builtin_code(model, operator)
            _, *covered = metadata.OPTION_LAYOUTS.get(code, [""])
            # `potScaleInt16` applies only to int16 tensors.
            assert vars(options).keys() - {"potScaleInt16"} == set(covered), type(options)

"""The cases themselves: a correct backend passes them all, and they leave no room for a wrong one."""

import re

import numpy as np
import pytest

from kit.sound import installed
from opdock.conformance.bounds import Bounds
from opdock.conformance.case import GraphCase
from opdock.conformance.cases import select
from opdock.conformance.check import run_case
from opdock.conformance.reference import allowed_results, typed_graph
from opdock.conformance.support import support_table
from opdock.errors import InputError
from opdock.ir.graph import OPERATORS
from opdock.plugin import dtypes


def test_ids_are_unique_and_need_no_quoting(cases):
    ids = {case.id for case in cases}
    assert len(ids) == len(cases) >= 2000
    assert [case_id for case_id in ids if not re.fullmatch(r"[\w.]+/\w+/[\w.-]+", case_id)] == []


@pytest.mark.parametrize(("precision", "step"), [("exact", 1), ("fast", 7)])
def test_a_sound_backend_passes(cases, precision, step):
    subject = installed(precision=precision)
    results = [run_case(case, subject) for case in cases[::step]]
    assert [(result.id, result.reason) for result in results if result.status == "failed"] == []
    assert {result.reason for result in results if result.status == "declined"} == {
        "the core's host copy does all the work"
    }


def test_every_operator_that_a_backend_can_claim_has_a_case(cases):
    tested = set()
    for case in cases:
        if isinstance(case, GraphCase):
            source, (inputs, *_) = case.instances()
            tested |= {node.op for node in typed_graph(source, inputs).nodes}
    claimable = {
        op for op, operator in OPERATORS.items() if operator.inputs and (operator.compute or operator.decompose)
    }
    assert claimable - tested == set()


def test_an_error_of_one_part_in_a_thousand_fails_every_float32_case(cases):
    """Outputs of nothing but zeros, infinities and NaNs cannot show such an error."""
    lenient = []
    for case in select(cases, ["*/float32"]):
        if isinstance(case, GraphCase) and not case.raises:
            source, (inputs, *_) = case.instances()
            graph = typed_graph(source, inputs)
            bounds = allowed_results(graph, inputs, "exact")[0]
            if graph.outputs[0].dtype == dtypes.FLOAT32:
                with np.errstate(all="ignore"):
                    shows = bounds.is_free | (np.isfinite(bounds.middle) & (np.abs(bounds.middle) > 1e-6))
                    if shows.any() and not bounds.excludes(np.asarray(bounds.middle * 1.001, np.float32)).any():
                        lenient.append(case.id)
    assert lenient == []


def test_bounds_tell_nan_from_infinity_and_from_numbers():
    bounds = Bounds.exactly(np.float32([np.nan, np.inf, 1]))
    assert not bounds.excludes(np.float32([np.nan, np.inf, 1])).any()
    assert bounds.excludes(np.float32([np.inf, np.finfo(np.float32).max, np.nan])).all()
    assert bounds.excludes(np.float32([0, -np.inf, np.nextafter(np.float32(1), 2)])).all()


def test_patterns_select_by_whole_parts(cases):
    assert {case.subject for case in select(cases, ["Max"])} == {"Max"}
    assert {case.dtype for case in select(cases, ["*/int8"])} == {dtypes.INT8}
    assert [case.id for case in select(cases, ["Add/float32/1"])] == ["Add/float32/1"]
    with pytest.raises(InputError, match="no case matches 'Addd'"):
        select(cases, ["Add", "Addd"])


def test_the_support_table_tells_whole_from_partial_support(cases):
    chosen = select(cases, ["Gemm", "Xor"])
    gemm = [case.id for case in select(cases, ["Gemm"])]
    table = support_table(chosen, {"one": gemm, "two": ["Gemm/float32/scaled"]})
    assert "| Gemm | f16 f32 | all | f32~ |" in table
    assert "| Xor | bool |  |  |" in table

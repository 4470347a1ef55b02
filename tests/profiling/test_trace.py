"""Traces of a GPU, written by hand in the shape that torch's profiler gives them."""

import json
from pathlib import Path

import pytest

from explog.logging_core.analysis.loading import load
from explog.logging_core.analysis.profile import profile_of
from explog.logging_core.log.opening import open_log
from explog.logging_core.sampling import trace

MAIN, AUTOGRAD, STREAM = 100, 101, 7


def event(category, name, thread, start, length, **args):
    args = {key.replace("_", " "): value for key, value in args.items()}
    fields = {"cat": category, "name": name, "tid": thread, "ts": start, "dur": length}
    return {"ph": "X", **fields, "args": args}


def launch(thread, start, name, length, category="kernel"):
    """The GPU gets to the work long after the host has left the operator."""
    return [
        event("cuda_runtime", "cudaLaunchKernel", thread, start, 1, correlation=start),
        event(category, name, STREAM, start + 5000, length, correlation=start),
    ]


def gpu_figures():
    shapes = {"Input_Dims": [[8, 4], [4, 2]]}
    node = "autograd::engine::evaluate_function: MmBackward0"
    events = [
        event("cpu_op", "aten::to", MAIN, 0, 5),
        *launch(MAIN, 1, "Memcpy HtoD (Pageable -> Device)", 70, "gpu_memcpy"),
        event("cpu_op", trace.layer_mark("Net.head", "Linear"), MAIN, 10, 20),
        event("cpu_op", "aten::mm", MAIN, 11, 5, Sequence_number=3, **shapes),
        *launch(MAIN, 12, "gemm", 300),
        event("cpu_op", "MyKernel", MAIN, 31, 5),
        *launch(MAIN, 32, "mine", 10),
        event("cpu_op", node, AUTOGRAD, 40, 20, Sequence_number=3),
        event("cpu_op", "aten::mm", AUTOGRAD, 41, 5, **shapes),
        *launch(AUTOGRAD, 42, "gemm", 600),
        event("cpu_op", "c10d::allreduce_", AUTOGRAD, 50, 5),
        *launch(AUTOGRAD, 51, "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)", 2000),
    ]
    spans = trace.read_spans(json.dumps({"traceEvents": events}))
    return trace.figures(spans, lambda time: (0, "forward") if time < 100 else None, steps=1)


def profile_in_log(profile, **facts):
    facts = {"start_time": 1.0, "device": "cuda:0"} | facts
    writer, _ = open_log(Path("a.log"), facts, append=False)
    writer.write_rows([((0.5, n / 2, 8, 8 * n, n, 16.0), {}, None) for n in range(1, 30)])
    writer.event("facts", profile=profile)
    writer.close()
    return profile_of(load(Path("a.log")))


def test_kernels_are_charged_to_the_layer_and_the_operator_that_launched_them():
    found = gpu_figures()
    assert found["layers"] == [
        {"name": "head", "type": "Linear", "forward": 3e-4, "backward": 6e-4}
    ]
    assert found["operators"][1] == {"name": "aten::mm", "seconds": 9e-4, "calls": 2}
    assert [(each["name"], each["seconds"]) for each in found["transfers"]] == [
        ("ncclDevKernel_AllReduce", 2e-3),
        ("Memcpy HtoD", 7e-5),
    ]
    assert (found["flops_per_step"], found["flops_missing"]) == (256, ["MyKernel"])


@pytest.mark.parametrize(
    ("gpu", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA GH200 144G HBM3e", 989e12),
        ("NVIDIA GH200 480GB", 989e12),
        ("NVIDIA H800", 989e12),
        ("NVIDIA A800 80GB PCIe", 312e12),
        ("NVIDIA A10G", 70e12),
        ("NVIDIA L40", 181e12),
        ("NVIDIA RTX 6000 Ada Generation", 364e12),
        ("NVIDIA GeForce RTX 3090 Ti", 80e12),
        ("NVIDIA GeForce RTX 4090", 165e12),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("Tesla V100-SXM2-16GB", 125e12),
        ("AMD Instinct MI300X", 1307e12),
        ("NVIDIA A10-4Q", None),
        ("GRID A100-20C", None),
        ("GRID T4-8Q", None),
    ],
)
def test_mfu_needs_a_known_peak(gpu, peak):
    profile = profile_in_log(gpu_figures() | {"gpu": gpu, "trace": None})
    assert profile.flops_per_sec == 512
    assert profile.mfu == (peak and 512 / peak)


@pytest.mark.parametrize(
    ("facts", "peak"), [({"model_gpus": 2}, 130e12), ({"device": "cpu"}, None)]
)
def test_the_peak_is_that_of_the_gpus_that_hold_the_model(facts, peak):
    profile = profile_in_log(gpu_figures() | {"gpu": "Tesla T4", "trace": None}, **facts)
    assert profile.peak_flops_per_sec == peak


def test_the_peak_is_that_of_all_gpus_that_ran_kernels():
    events = [*launch(MAIN, 1, "gemm", 5), *launch(MAIN, 3, "gemm", 5)]
    events[1]["args"]["device"], events[3]["args"]["device"] = 0, 1
    spans = trace.read_spans(json.dumps({"traceEvents": events}))
    found = trace.figures(spans, lambda _: (0, "forward"), steps=1)
    assert profile_in_log(found | {"gpu": "Tesla T4", "trace": None}).peak_flops_per_sec == 130e12


def test_the_hosts_times_do_not_stand_in_for_a_gpus():
    profile = profile_in_log(gpu_figures() | {"clock": "host", "trace": None})
    assert (profile.clock, profile.layers, profile.flops_per_step) == (None, (), 256)


@pytest.mark.parametrize("damaged", [3, {}, {"clock": "cuda", "layers": [None]}])
def test_a_damaged_profile_is_left_out(damaged):
    assert profile_in_log(damaged) is None


def test_each_filter_of_a_grouped_convolution_sees_only_its_group():
    image, weight = [2, 8, 5, 5], [8, 1, 3, 3]
    values = [""] * 7 + ["False", "[0, 0]", "8", "[True, True, False]"]
    args = {"Input Dims": [image, image, weight], "Concrete Inputs": values}
    assert trace.count_flops("aten::convolution_backward", args) == 2 * 2 * (2 * 8 * 5 * 5) * 9

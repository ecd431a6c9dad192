import pytest
import torch

from countgeo_models.errors import ModelError
from countgeo_models.inference import devices, openvino_runtime
from countgeo_models.inference.devices import choose_device, choose_precision


@pytest.mark.parametrize(
    ("capabilities", "asked", "precision"),
    [
        (["FP32"], "auto", "fp32"),
        (["FP32", "BF16"], "auto", "fp32"),
        (["FP32"], "bf16", "fp32"),
        (["WINOGRAD", "BF16"], "auto", "bf16"),
        (["WINOGRAD", "BF16"], "fp16", "fp32"),  # As when a CPU resumes a run that a GPU began.
        (["WINOGRAD", "BF16"], "fp32", "fp32"),
    ],
)
def test_half_precision_is_used_only_where_the_cpu_has_it(
    monkeypatch, capabilities, asked, precision
):
    monkeypatch.setattr(openvino_runtime, "cpu_capabilities", lambda: capabilities)
    assert choose_precision(asked, choose_device("cpu")) == precision


def test_graphs_run_in_bf16_only_on_request(monkeypatch):
    monkeypatch.setattr(openvino_runtime, "cpu_capabilities", lambda: ["WINOGRAD", "BF16"])
    cpu = choose_device("cpu")
    assert [choose_precision(name, cpu, True) for name in ("auto", "bf16")] == ["fp32", "bf16"]


@pytest.mark.parametrize("name", ["gpu", "mps", "cuda:x", "cuda:99"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(ModelError, match=name):
        choose_device(name)


def test_auto_says_why_it_takes_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "_DRIVER", "no-such-driver")
    assert choose_device("auto") == devices.Device(
        "cpu", "the CPU, since there is no NVIDIA driver"
    )


def test_a_gpu_that_torch_sees_and_cannot_use(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nand more advice")

    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    chosen = choose_device("auto")
    assert not chosen.is_gpu
    assert chosen.description.endswith("no kernel image is available)")
    with pytest.raises(ModelError, match=r"no kernel image.*--device cpu"):
        choose_device("cuda")

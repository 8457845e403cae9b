"""What torch.profiler and kiln.profile show."""

import pytest

import kiln
from tests.python.support.torch_support import compiled, torch, torch_device  # noqa: F401


def mixed(x, w):
    y = torch.linalg.inv(x)
    return (y * 2).softmax(-1), torch.addmm(w, w, w)


def arguments(device):
    return torch.eye(96, device=device), torch.ones(96, 96, device=device)


def test_torchs_profiler_sees_kernels_and_calls(device):
    function, double, given = compiled(mixed), kiln.jit(lambda x: x + x), arguments(device)
    function(*given), double(given[0])
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        function(*given), double(given[0])
    function(*given)
    names = [event.name for event in profiler.events()]
    assert names.count("aten::linalg_inv_ex") == names.count("aten::addmm") == 1
    assert [name.split("_")[2] for name in names if name.startswith("kiln_k")] == [
        "row",
        "pointwise",
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_listing_has_times_lines_and_reasons(device, dynamic):
    function, given = compiled(mixed, dynamic=dynamic), arguments(device)
    function(*given)
    with kiln.profile() as steps:
        for _ in range(3):
            function(*given)
    (kernel,) = [step for step in steps if step.reason is None]
    (inverse,) = [step for step in steps if "inv_ex" in step.name]
    first = mixed.__code__.co_firstlineno
    assert (inverse.source, kernel.source) == (f"{__file__}:{first + 1}", f"{__file__}:{first + 2}")
    assert inverse.reason == "Kiln has no rule for it"
    assert (kernel.calls, kernel.bytes) == (3, 3 * 2 * 96 * 96 * 4)
    assert kernel.seconds > 0 and kernel.share > 0 and (inverse.share is None) == dynamic
    assert [step.seconds for step in steps] == sorted((x.seconds for x in steps), reverse=True)
    assert len(str(steps).splitlines()) == len(steps) + 1


def test_listings_do_not_nest_and_end_with_an_error():
    with pytest.raises(kiln.Error, match="inside itself"), kiln.profile(), kiln.profile():
        pass
    with kiln.profile() as steps:
        pass
    assert steps == []

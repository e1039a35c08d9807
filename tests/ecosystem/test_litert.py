import pytest

from tests.ecosystem import examples


@pytest.mark.long
def test_a_converted_model_gives_the_devices_outputs(tmp_path):
    (result,) = examples.results_in(examples.output_of(tmp_path, "litert.py", JAX_PLATFORMS="cpu"))
    assert result["litert"] == pytest.approx(result["device"], abs=1e-5)

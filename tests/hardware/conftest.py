import pytest


@pytest.fixture(autouse=True, scope="package")
def _on_hardware(request):
    if not request.config.getoption("--hardware"):
        pytest.skip("it needs a real GPU: run `python3 dev.py gpu-test` on one")


@pytest.fixture(autouse=True)
def _real_gpu(gpu):
    pass


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this torch cannot use a GPU")
    return module

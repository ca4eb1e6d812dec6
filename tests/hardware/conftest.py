import pytest


@pytest.fixture(scope="package")
def real_gpu(request):
    if not request.config.getoption("--hardware"):
        pytest.skip("it needs a real GPU: run `python3 dev.py gpu-test` on one")


@pytest.fixture(autouse=True)
def _on_a_gpu(gpu):
    pass


@pytest.fixture
def torch(real_gpu):
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this torch cannot use a GPU")
    return module

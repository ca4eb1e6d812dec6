"""Kernels as operators of JAX, against the same functions written with jax.numpy."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from tests.support import dynamic_kernels as dynamic
from tests.support import framework_kernels as kernels

jax = pytest.importorskip("jax")
jnp = jax.numpy


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), "float32")


def wave(x, scale=2.0, shift=0):
    return jnp.sin(x * scale) * x + shift


def assert_same(ours, theirs, tolerance=2e-5):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for found, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert_allclose(np.asarray(found, "float64"), np.asarray(wanted, "float64"), rtol=tolerance, atol=tolerance)


def agree(use, kernel, reference, tolerance=2e-5):
    assert_same(use(hybrid.to_jax(kernel)), use(reference), tolerance)


def loss(function):
    return lambda *args: (function(*args) ** 2).sum()


USES = {
    "eager": lambda f: f(normal(5)),
    "grad of vmap": lambda f: jax.grad(loss(jax.vmap(f, 1, 1)))(normal(5, 3)),
    "jit of vmap of grad": lambda f: jax.jit(jax.vmap(jax.grad(loss(f))))(normal(3, 5)),
    "vmap of vmap": lambda f: jax.vmap(jax.vmap(f))(normal(2, 3, 5)),
    "grad of grad": lambda f: jax.grad(loss(jax.grad(loss(f))))(normal(5)),
    "jvp": lambda f: jax.jvp(f, (normal(5),), (normal(5, seed=1),)),
    "hessian": lambda f: jax.jit(jax.hessian(loss(f)))(normal(5)),
    "jacrev": lambda f: jax.jacrev(f)(normal(5)),
    "transposed batch of tangents": lambda f: jax.linear_transpose(
        jax.vmap(jax.linearize(f, normal(5))[1]), normal(2, 5)
    )(normal(2, 5)),
    "scan": lambda f: jax.grad(lambda x: jax.lax.scan(lambda x, _: (jax.checkpoint(f)(x), 0), x, length=2)[0].sum())(
        normal(5)
    ),
    "empty batch": lambda f: jax.vmap(f)(normal(0, 5)),
}


@pytest.mark.parametrize("use", USES)
def test_transformations(use):
    agree(USES[use], kernels.wave, wave, 1e-4)


def test_second_order_through_a_reused_result():
    x, weights = normal(2, 3), normal(2, 3, seed=1)
    agree(
        lambda f: jax.jit(jax.grad(loss(jax.grad(lambda x: (f(x) * weights).sum()))))(x),
        kernels.softmax,
        jax.nn.softmax,
    )


def test_gradients_of_a_shared_argument():
    a, b = normal(4, 3, 5), normal(5, 2)
    agree(lambda f: jax.grad(loss(jax.vmap(f, (0, None))), (0, 1))(a, b), kernels.matmul, jnp.matmul)
    agree(lambda f: jax.vmap(jax.grad(loss(f), 1), (0, None))(a, b), kernels.matmul, jnp.matmul)


def test_it_is_one_native_call():
    text = jax.jit(jax.vmap(hybrid.to_jax(kernels.softmax))).lower(normal(3, 4, 9)).as_text()
    assert text.count("custom_call @hybrid") == text.count("custom_call") == 1
    assert "callback" not in text and "while" not in text


def test_several_results_take_the_dtypes_that_jax_has():
    def reference(x):
        return x * x, (x * x).sum(), (x > 0).sum()

    agree(lambda f: jax.jit(f)(normal(7)), kernels.summary, reference)
    agree(lambda f: jax.grad(lambda x: f(x)[1] * f(x)[2])(normal(7)), kernels.summary, reference)
    with jax.enable_x64():
        agree(lambda f: f(normal(7).astype("float64")), kernels.summary, reference, 1e-12)


def test_an_integer_result_that_jax_cannot_hold_is_a_fault():
    total = jax.jit(hybrid.to_jax(hybrid.kernel("def f(x):\n    return x.sum()")))
    assert total(jnp.array([2**30, 2**30 - 1])) == 2**31 - 1
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="does not fit in int32"):
        total(jnp.array([2**30, 2**30])).block_until_ready()


def test_numbers():
    x = normal(5)
    agree(lambda f: [f(x, 0.5), f(x, shift=3, scale=1.5), f(x, np.float32(3))], kernels.wave, wave)
    agree(lambda f: jax.jit(f)(x, 0.5, 3), kernels.wave, wave)
    agree(lambda f: jax.grad(loss(f), (1, 2))(x, 0.5, 1.0), kernels.wave, wave)
    agree(lambda f: jax.vmap(f, (None, 0))(x, normal(3)), kernels.wave, wave)
    assert_array_equal(jax.jit(kernels.head, static_argnums=1)(x, 2), x[:2])
    with pytest.raises(hybrid.CompileError, match="cannot be traced"):
        jax.jit(kernels.head)(x, 2)


def test_a_traced_number_may_be_a_tensor_of_rank_0():
    double = hybrid.kernel("def double(x):\n  y = output_tensor(x.shape, x.dtype)\n  y[()] = x[()] * 2\n  return y")
    assert jax.value_and_grad(double)(3.0) == (6, 2)


def test_integer_arrays():
    index = np.array([4, 0, 4, -1], "int32")
    agree(lambda f: jax.value_and_grad(loss(f))(normal(5), index), kernels.gather, lambda x, index: x[index])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_floats(dtype):
    x = normal(5).astype(dtype)
    agree(lambda f: jax.jit(jax.value_and_grad(lambda x, s: f(x, s).sum()))(x, 0.5), kernels.wave, wave, 3e-2)


def test_written_arguments_are_copied():
    y, x = normal(5), normal(5, seed=1)
    agree(lambda f: [f(y, x), jax.grad(loss(f), (0, 1))(y, x)], kernels.scale_in_place, jnp.multiply)
    assert_same(kernels.scale_in_place(y, x), y * x)
    assert_array_equal(y, normal(5))
    with pytest.raises(hybrid.CompileError, match="would be lost"):
        hybrid.kernel("def clear(x):\n    x[0] = 0")(y)


@pytest.mark.parametrize("kernel", [kernels.product_by_compute, kernels.product_by_builder], ids=["compute", "builder"])
def test_traced_kinds(kernel):
    def use(f):
        return jax.vmap(jax.value_and_grad(lambda x, y: f(x, y, gain=3.0).sum(), (0, 1)))(
            normal(2, 5), normal(2, 5) + 1
        )

    agree(use, kernel, lambda x, y, gain: x * y * gain)


def test_bprop():
    x = normal(2, 5)
    for op in (kernels.straight_through, hybrid.to_jax(kernels.straight_through)):
        assert_same(jax.jit(jax.vmap(jax.value_and_grad(lambda x: op(x).sum())))(x), (wave(x).sum(1), 3 * x))


def test_jit_function():
    def reference(x, w):
        return (jnp.tanh(x @ w) * 2 + jax.lax.stop_gradient(x @ w)).sum(1)

    agree(lambda f: jax.jit(jax.value_and_grad(loss(f), (0, 1)))(normal(3, 5), normal(5, 2)), kernels.layer, reference)


def test_a_kernel_called_directly():
    x = normal(5)
    assert isinstance(kernels.wave(x), jax.Array)
    assert_same(jax.jit(jax.grad(loss(kernels.wave)))(x), jax.grad(loss(wave))(x))


def test_each_device_of_a_mesh_runs_its_part(run_python):
    program = """
        import jax, numpy as np
        from tests.support.framework_kernels import matmul

        jax.config.update("jax_num_cpu_devices", 2)
        mesh, P = jax.sharding.Mesh(jax.devices(), ("rows",)), jax.P
        a, b = np.arange(12.0).reshape(4, 3), np.arange(6.0).reshape(3, 2)

        def gradients(f):
            f = jax.shard_map(f, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
            return jax.jit(jax.grad(lambda a, b: (f(a, b) ** 2).sum(), (0, 1)))(a, b)

        print(all(map(np.allclose, gradients(matmul), gradients(jax.numpy.matmul))))
    """
    assert run_python(program) == "True"


def test_kernels_of_one_name_and_changed_captures():
    (first, change), (second, _) = kernels.times(2), kernels.times(3)
    x, first, second = normal(4), hybrid.to_jax(first), hybrid.to_jax(second)
    assert_same([first(x), second(x)], [jnp.stack([2 * x] * 2), jnp.stack([3 * x] * 3)])
    _, pullback = jax.vjp(first, x)
    change(2.5)
    assert_same(first(x), jnp.stack([2.5 * x] * 2))
    with pytest.raises(hybrid.CompileError, match="has changed"):
        pullback(jnp.ones((2, 4)))


@pytest.mark.parametrize("index", [5, 100, -1234, -(2**31)])
def test_a_fault_names_the_tensor_and_the_line(index):
    x, indices = normal(5), np.array([0, index], "int32")
    with pytest.raises(IndexError) as direct:
        kernels.gather(np.asarray(x), indices)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as through_xla:
        jax.jit(kernels.gather)(x, indices).block_until_ready()
    assert f"IndexError: {direct.value}" in str(through_xla.value)


def test_concurrent_executions_on_a_pool_that_is_resized():
    product, before = jax.jit(kernels.matmul), hybrid.get_num_threads()
    a, b = normal(256, 256), normal(256, 256, seed=1)
    wanted = kernels.matmul(np.asarray(a), np.asarray(b))

    def run(turn):
        if turn % 8 == 0:
            hybrid.set_num_threads(1 + turn // 8)
        return np.array_equal(product(a * 2**turn, b), wanted * 2**turn)

    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(run, range(30)))
    finally:
        hybrid.set_num_threads(before)


def test_subnormal_numbers_are_kept():
    x = np.full(4, 1e-40, "float32")
    assert_array_equal(jax.jit(kernels.pair_sums)(x), x[:2] * 2)


def test_other_platforms_are_refused():
    with pytest.raises(hybrid.DeviceError, match="only on the CPU and NVIDIA's GPUs"):
        jax.jit(kernels.wave).trace(normal(5)).lower(lowering_platforms=("tpu",))


def test_another_version_of_the_interface_is_refused():
    from hybrid.tracing.jax.xla import Abi

    text = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    with pytest.raises(hybrid.HybridError, match="version 1"):
        Abi(text.replace("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1"))
    grown = Abi(text.replace("struct XLA_FFI_Buffer {", "struct XLA_FFI_Buffer { int64_t added;"))
    assert grown.offset("Buffer", "data") == Abi(text).offset("Buffer", "data") + 8


def test_random_numbers_come_from_a_key():
    x, function = normal(3), jax.jit(dynamic.noisy)
    once, other = (function(x, jax.random.key(seed)) for seed in (0, 1))
    assert not np.allclose(once, other)
    assert_same([dynamic.noisy(x, jax.random.key(0)), function(x, jax.random.PRNGKey(0))], [once, once])
    assert_same(x * jax.grad(lambda x: dynamic.noisy(x, jax.random.key(0)).sum())(x), once)
    for refused in (dynamic.globally_noisy, lambda x: dynamic.noisy(x, np.random.default_rng(0))):
        with pytest.raises(hybrid.CompileError, match=r"jax\.random\.key"):
            jax.jit(refused)(x)


def test_lengths_that_depend_on_data_are_refused_in_a_trace():
    with pytest.raises(hybrid.CompileError, match=r"(?s)must know shapes ahead.*return y, count"):
        jax.jit(dynamic.POSITIVE)(normal(5))
    with pytest.raises(hybrid.CompileError, match=r"(?s)must know shapes ahead.*count"):
        jax.jit(dynamic.TEMPORARY)(normal(5), jnp.array([3]))

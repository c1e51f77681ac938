"""Timing a call, and reporting a row."""

import resource
import statistics
import time

import jax
import jax.numpy as jnp

KEY = jax.random.key(0)


def once(call):
    start = time.perf_counter()
    value = jax.block_until_ready(call())
    return time.perf_counter() - start, value


def warm(call, repeats=7):
    """The first call's seconds, the median of later ones, and the answer."""
    first, value = once(call)
    return first, statistics.median(once(call)[0] for _ in range(repeats)), value


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def product_rate():
    """Floating-point operations a second in a large float32 matrix product on this device, at its best."""
    size = 1536 if jax.default_backend() == "cpu" else 8192
    a = jnp.ones((size, size))
    product = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    best = min(once(lambda: product(a))[0] for _ in range(20))  # a median moves with the machine's other work
    return 2 * size**3 / best


def report(name, count, timing, peer, flops=None):
    """`timing` is from `warm`, `peer` from `peers.on_all_cores`, and `flops` counts one replicate's products."""
    (first, seconds, ours), (peer_name, theirs, their_answer) = timing, peer
    each, compiling = seconds / count, first - seconds
    even = f"{compiling / (theirs - each):,.0f}" if theirs > each else "never"
    rate = f"{flops / each / product_rate():.1%} of the product rate; " if flops else ""
    print(
        f"{name}: {each * 1e6:,.1f} us a replicate, {theirs / each:.2f}x {peer_name} ({theirs * 1e6:,.1f} us); "
        f"compile {compiling:.1f} s, breaks even at {even}; {rate}"
        f"answer {float(ours):.5g} against {their_answer:.5g}"
    )


def beside(name, ours, theirs):
    print(f"  {name}: {theirs * 1e6:,.1f} us a replicate; jaxrisk is {theirs / ours:.1f}x as fast")

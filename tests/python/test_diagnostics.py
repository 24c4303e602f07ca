"""An invalid program gets a message with the user's line and names."""

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import fails, ints, run, zeros

pytestmark = pytest.mark.usefixtures("sim")


def python_min(A):
    return min(A[0], A[1])  # <-


def python_loop(A):
    for i in T.serial(2):  # <-
        A[i] = 0


def python_squares(x):
    for _ in range(40):
        x = x * x + x  # <-
    return x


def rebound_in_branch(A):
    v = 1
    if A[0] > 0:
        v = 2
    A[0] = v  # <-


def bound_on_both_sides(A):
    if A[0] > 0:
        v = 1
    else:
        v = 2
    A[0] = v  # <-


def accumulated_in_name(A):
    total = A[0]
    for i in range(3):
        total = total + i
    A[0] = total  # <-


def index_after_loop(A):
    for i in range(3):
        A[i] = 0
    A[i] = 1  # <-


def tile_after_branch(A):
    if A[0] > 0:
        tile = T.alloc_local(4, "int32")
    tile[0] = 1  # <-


def smuggled_value(A):
    kept = []
    for i in range(3):
        kept.append(i)
    A[0] = kept[0]  # <-


def truth_in_python(A):
    A[0] = python_min(A)


def loop_in_python(A):
    python_loop(A)


def dynamic_python_index(A):
    A[0] = [1, 2][A[0]]  # <-


def whole_buffer_update(A):
    A += 1  # <-


def dynamic_return(A):
    if A[0] > 0:
        return  # <-


def endless_while(A):
    while True:  # <-
        A[0] = 1


def loop_else(A):
    for i in range(2):  # <-
        A[i] = 0
    else:
        A[0] = 1


def dynamic_break_of_unrolled(A):
    for i in [0, 1]:
        if A[i] > 0:
            break  # <-


def break_of_parallel(A):
    for _ in T.Parallel(4):
        break  # <-


def too_many_names(A):
    for i, j in T.Parallel(4):  # <-
        A[i] = j


@T.macro
def increment(x: T.Ref):
    x += 1
    return x


def skipped_macro(A):
    A[0] = A[1] > 0 and increment(A[2]) > 0  # <-


def skipped_atomic(A):
    A[0] = T.atomic_add(A[1], 1, return_prev=True) if A[2] > 0 else 0  # <-


def reference_to_value(A):
    increment(A[0] + 1)  # <-


def integer_division(A):
    A[0] = A[1] / 2  # <-


def float_floor_division(A):
    A[0] = T.float32(A[1]) // 2  # <-


def float_shift(A):
    A[0] = T.float32(A[1]) << 2  # <-


def float_index(A):
    A[0.5] = 1  # <-


def wrong_rank(A):
    A[0, 0] = 1  # <-


def strided_slice(A):
    T.clear(A[::2])  # <-


def string_value(A):
    A[0] = "one"  # <-


def unequal_reinterpret(A):
    A[0] = T.reinterpret(A[0], "float16")  # <-


def unknown_type(A):
    T.alloc_shared(4, "float17")  # <-


def dynamic_tile(A):
    T.alloc_shared(A[0], "int32")  # <-


def unequal_view(A):
    T.reshape(A, (5,))  # <-


def unequal_copy(A):
    tile = T.alloc_shared(8, "int32")
    T.copy(A, tile)  # <-


def copy_of_number(A):
    T.copy(1, A)  # <-


def unequal_gemm(A):
    a, b = T.alloc_shared((16, 32), "float16"), T.alloc_shared((16, 16), "float16")
    T.gemm(a, b, T.alloc_fragment((16, 16), "float32"))  # <-


def unequal_reduction(A):
    tile, out = T.alloc_fragment((4, 8), "int32"), T.alloc_fragment(8, "int32")
    T.reduce_sum(tile, out, dim=1)  # <-


def unknown_order(A):
    T.atomic_add(A[0], 1, memory_order="strict")  # <-


def nested_launch(A):
    with T.Kernel(1):  # <-
        A[0] = 1


def unknown_name(A):
    T.tcgen05_gemm(A, A, A)  # <-


def unknown_option(A):
    T.reduce_sum(A, A, in_cluster=True)  # <-


def unknown_private_name(A):
    A[0] = T.__erf(A[0])  # <-


def unknown_constant(A):
    A[0] = A[1] * T.pi  # <-


def unknown_attribute(A):
    A[0] = A.length  # <-


def missing_argument(A):
    T.gemm(A, A)  # <-


def missing_result(A):
    T.reduce_sum(A)  # <-


def extra_argument(A):
    T.clear(A, 0)  # <-


def missing_operand(A):
    A[0] = T.clamp(A[0], max_val=1)  # <-


def missing_macro_argument(A):
    increment()  # <-


def number_as_name(A):
    A[0] = T.const(2, "float32")  # <-


def float_size(A):
    T.dynamic("n", "float32")  # <-


def enormous_expression(A):
    A[0] = python_squares(A[0])


def thread_layout(A):
    tile = T.alloc_fragment(4, "int32")
    T.annotate_layout({tile: T.Fragment((4,), forward_fn=lambda i: i)})  # <-


MISTAKES = {
    rebound_in_branch: r"(?s)`v` was bound in a branch.*T\.alloc_var",
    bound_on_both_sides: "`v` was bound in a branch",
    accumulated_in_name: "`total` was bound in a loop",
    index_after_loop: "`i` was bound in a loop",
    tile_after_branch: "`tile` was bound in a branch",
    smuggled_value: "`i` is used after",
    truth_in_python: r"(?s)only when the kernel runs.*T\.min",
    loop_in_python: "T.macro",
    dynamic_python_index: "only when the kernel runs",
    whole_buffer_update: "`A` is not a scalar",
    dynamic_return: "thread_return",
    endless_while: "can never change",
    loop_else: "`else` after a loop",
    dynamic_break_of_unrolled: "cannot `break`",
    break_of_parallel: "parallel loop",
    too_many_names: "2 names",
    skipped_macro: "a macro cannot stand",
    skipped_atomic: "an atomic cannot stand",
    reference_to_value: "`x` is a T.Ref",
    integer_division: "use `//`",
    float_floor_division: "`//` takes integers",
    float_shift: "float32",
    float_index: "must be an integer",
    wrong_rank: "`A` has the shape",
    strided_slice: "cannot have a step",
    string_value: "got a `str`",
    unequal_reinterpret: "float16",
    unknown_type: "float17",
    dynamic_tile: "not known",
    unequal_view: "`A`",
    unequal_copy: "`A`.*`tile`",
    copy_of_number: "expected a buffer",
    unequal_gemm: "`a`.*32.*`b`.*16",
    unequal_reduction: "`out`",
    unknown_order: "'strict'",
    nested_launch: "inside another",
    unknown_name: "`T.tcgen05_gemm` is not supported",
    unknown_option: "'in_cluster', which is not supported",
    unknown_private_name: "`T.__erf` is not supported",
    unknown_constant: "`T.pi` is not supported",
    unknown_attribute: "no attribute 'length'",
    missing_argument: r"gemm\(\) missing .*'C'",
    missing_result: r"error: reduce_sum\(\) missing .*'out'",
    extra_argument: r"clear\(\) takes 1",
    missing_operand: r"`T.clamp` takes \(dst, min_val, max_val\)",
    missing_macro_argument: r"increment\(\) missing",
    number_as_name: r"(?s)names of sizes.*T\.float32\(2\)",
    float_size: "`n` cannot be float32",
    enormous_expression: "an expression has more than",
    thread_layout: "gives a thread and a slot",
}


@pytest.mark.parametrize("body", MISTAKES, ids=lambda body: body.__name__)
def test_a_mistake_is_reported_at_its_line(body):
    with fails(MISTAKES[body]):
        run(zeros(4), threads=32)(body)


def test_the_process_stays_usable_after_an_error():
    with pytest.raises(tilewright.CompileError):
        run(zeros(4))(skipped_macro)

    @run(ints(1))
    def result(A):
        increment(A[0])

    assert result.tolist() == [2]


def test_an_error_in_a_macro_names_the_call():
    with fails("in a macro called here") as caught:
        run(zeros(4))(wrong_rank)
    assert "harness.py" in str(caught.value)


def test_a_static_assertion_fails_while_tracing():
    with pytest.raises(AssertionError, match="4 is odd"):

        @run(zeros(4))
        def result(A):
            assert A.shape[0] % 2, f"{A.shape[0]} is odd"


def test_too_much_shared_memory_lists_the_buffers():
    with pytest.raises(tilewright.CompileError, match=r"(?s)\.py:\d+: .*shared.*huge"):

        @run(torch.zeros(300, 256), threads=128)
        def result(A):
            huge = T.alloc_shared((300, 256), "float32")
            T.copy(A, huge)
            T.copy(huge, A)


def test_a_statement_outside_any_kernel():
    with fails("works only in"):
        T.alloc_shared(4, "int32")  # <-


def test_a_parameter_with_no_type():
    with fails("`A` has no usable type"):

        @T.prim_func  # <-
        def kernel(A):
            pass


def test_a_program_can_ask_whether_a_name_exists():
    assert hasattr(T, "gemm") and not hasattr(T, "tcgen05_gemm") and not hasattr(T, "__erf")
    assert T.float16 not in (T.float8_e4m3fnuz, T.ptr)


def test_an_eager_function_is_given_a_tensor_with_no_type():
    @tilewright.jit  # <-
    def clear(A):
        with T.Kernel(1):
            A[0] = 0

    with fails("`A` is given a tensor, but has no type"):
        clear(zeros(4))
    with fails("but 2 were given", tilewright.ArgumentError):
        clear.compile(1, 2)  # <-


def test_a_kernel_is_called_with_keywords():
    @T.prim_func  # <-
    def clear(A: T.Tensor(4, "int32")):
        with T.Kernel(1):
            T.clear(A)

    with fails(r"takes its arguments \(A\) by position", tilewright.ArgumentError):
        tilewright.compile(clear)(A=zeros(4))


def test_an_error_from_within_an_operation_has_the_line():
    with fails("float16x2 cannot be cast to int32"):

        @run(zeros(1))
        def result(A):
            A[0] = T.float16x2(1, 2)  # <-


def test_a_function_with_no_source():
    namespace = {}
    exec("def hidden(): pass", namespace)
    with pytest.raises(tilewright.CompileError, match="source of `hidden` is not available"):
        T.prim_func(namespace["hidden"])


def past_the_tile(A):
    tile = T.alloc_shared(4, "int32")
    tile[A[0] + 4] = 1  # <-
    A[1] = tile[0]


def test_the_simulator_reports_an_index_past_a_tile():
    with fails("tile", tilewright.CheckError):
        run(zeros(4))(past_the_tile)


def test_the_simulator_reports_a_deadlock():
    with pytest.raises(tilewright.CheckError, match=r"(?s)test_diagnostics.py:\d+: .*deadlock"):

        @run(zeros(1), threads=64)
        def result(A):
            if T.get_thread_binding() < 32:
                T.sync_threads(1, 64)
            else:
                T.sync_threads(2, 64)
            A[0] = 1

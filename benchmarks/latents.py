"""The suites of `operators.py` for latent attention."""

import torch

import tilewright
import tilewright.language as T
from attending import E4M3, assert_attention, normal, relative_error
from latent import assert_like_flash_mla, assert_sparse, exact_sparse, packed_cache
from tilewright import ops
from timing import H100_BYTES_PER_MICROSECOND, rotate, rotation_microseconds

QUERIES, KEYS = 4096, 8192
# FlashMLA is in no registry. By heads, width and indices, these are its microseconds (at commit
# 9241ae3) from one run on an H100 SXM by this method, in which a product by cuBLAS took `CONTROL`.
FLASH_MLA = {(128, 576, 2048): 3600.1, (64, 512, 512): 521.0, (128, 512, 1024): 1768.8}
CONTROL = 1384.5


def distinct_indices(batch, queries, keys, slots):
    return torch.rand(batch, queries, keys).topk(slots).indices.int()


def prefill_inputs(heads, dim, slots):
    q, kv = normal(1, QUERIES, heads, dim), normal(1, KEYS, dim)
    return [q, kv, distinct_indices(1, QUERIES, KEYS, slots)]


def teraflops(pairs, columns, microseconds):
    return 2 * pairs * columns / microseconds / 1e6


def time_prefill(*case):
    rotation = rotate(lambda: prefill_inputs(*case))
    q, kv, indices = rotation[0]
    results = ops.sparse_attention(q, kv, indices, return_lse=True)
    assert_sparse(results, q, kv, indices, sample=[0, 131, 132, 2000, QUERIES - 1])
    q, kv = q / 10, kv / 10
    out, lse = ops.sparse_attention(q, kv, indices, scale=0.5, return_lse=True)
    exact = exact_sparse(q[:, -8:].double(), kv.double(), indices[:, -8:], 512, scale=0.5)
    assert_like_flash_mla(out[:, -8:], lse[:, -8:], *exact)
    return rotation_microseconds(ops.sparse_attention, rotation), rotation


def sparse():
    square = rotate(lambda: [normal(8192, 8192), normal(8192, 8192)])
    control = rotation_microseconds(lambda a, b: a @ b.T, square)
    for case, theirs in FLASH_MLA.items():
        taken = time_prefill(*case)[0]
        ratio = theirs / taken
        yield case, taken, {"FlashMLA": ratio * control / CONTROL, "FlashMLA unscaled": ratio}


@tilewright.jit(pass_configs={"tl.disable_thread_storage_sync": True})
def gather_only(dim, slots, blocks):
    """Brings each query's rows to shared memory, three steps of 64 at a time, and does no more."""

    @T.prim_func
    def gather(
        KV: T.Tensor((KEYS, dim), T.bfloat16), Indices: T.Tensor((QUERIES * slots,), T.int32)
    ):
        with T.Kernel(blocks, threads=256) as block:
            tiles = T.alloc_shared((3, 64, dim), T.bfloat16)
            rows = T.alloc_local((2,), T.int32)
            thread = T.get_thread_binding()
            T.clear(rows)
            for step in T.serial(T.ceildiv(QUERIES * slots // 64 - block, blocks)):
                for i in T.unroll(2):
                    for panel in T.unroll(dim // 64):
                        column = panel * 64 + thread % 8 * 8
                        target = T.address_of(tiles[step % 3, thread // 8 * 2 + i, column])
                        T.ptx_cp_async(target, T.address_of(KV[rows[i], column]), 8)
                    rows[i] = Indices[(step * blocks + block) * 64 + thread // 8 * 2 + i]
                T.ptx_commit_group()
                T.ptx_wait_group(2)
            T.ptx_wait_group(0)

    return gather


def sparse_few_heads():
    blocks = torch.cuda.get_device_properties().multi_processor_count
    for _, dim, slots in FLASH_MLA:
        taken, rotation = time_prefill(16, dim, slots)
        rows = [(kv[0], indices.flatten()) for _, kv, indices in rotation]
        peer = rotation_microseconds(gather_only(dim, slots, blocks), rows)
        yield (16, dim, slots), taken, {"the gather alone": peer / taken}


def sparse_backward():
    for heads, dim, slots in FLASH_MLA:
        q, kv, indices = prefill_inputs(heads, dim, slots)
        out, lse = ops.sparse_attention(q, kv, indices, return_lse=True)
        d_out = torch.zeros_like(out)
        d_out[:, -8:].normal_()
        d_q, d_kv = ops.sparse_attention_backward(d_out, q, kv, indices, out, lse)
        leaves = [q[:, -8:].double().requires_grad_(), kv.double().requires_grad_()]
        exact = exact_sparse(*leaves, indices[:, -8:], 512)[0]
        expected = torch.autograd.grad(exact, leaves, d_out[:, -8:].double())
        assert max(map(relative_error, (d_q[:, -8:], d_kv), expected)) < 2**-7

        given = d_out.normal_(), q, kv, indices, out, lse
        taken = rotation_microseconds(ops.sparse_attention_backward, [given] * 2)
        rate = teraflops(QUERIES * heads * slots, 3 * dim + 2 * 512, taken)
        yield (heads, dim, slots), taken, {"TileLang's published 100 TFLOP/s": rate / 100}


def time_dense(heads, queries, dtype=torch.bfloat16, varies=False, batch=128):
    pages = KEYS // 64 * (2 if varies else 1)
    q = normal(batch, queries, heads, 576, dtype=dtype)
    pool = torch.randn(batch * pages, 64, 576, dtype=torch.bfloat16).to(dtype)
    table = torch.randperm(len(pool), dtype=torch.int32).view(batch, -1)
    lengths = torch.full((batch,), KEYS, dtype=torch.int32)
    if varies:
        lengths.random_(queries, 2 * KEYS)

    def call(pool):
        return ops.latent_attention(
            q, pool, causal=True, key_lengths=lengths, page_table=table, return_lse=True
        )

    for b in (0, batch // 2, batch - 1):
        keys = pool.view(torch.uint8)[table[b]].view(dtype).view(-1, 1, 576)[: lengths[b]]
        results = [x[b] for x in call(pool)]
        assert_attention(*results, q[b], keys, keys[..., :512], torch.bfloat16, causal=True)
    taken, rows = rotation_microseconds(call, [(pool,)] * 2), int(lengths.sum())
    return (batch, heads, queries, "varied" if varies else "equal"), taken, {
        "the memory limit": rows * 576 * dtype.itemsize / H100_BYTES_PER_MICROSECOND / taken,
        "FlashMLA's published 660 TFLOP/s": teraflops(rows * heads * queries, 1088, taken) / 660,
    }  # fmt: skip


def latent_few_heads():
    return (time_dense(16, 1, varies=varies) for varies in (False, True))


def latent_many_heads():
    return (time_dense(128, 2, varies=varies) for varies in (False, True))


def latent_fp8():
    return (time_dense(heads, queries, E4M3) for heads, queries in ((16, 1), (128, 2)))


def sparse_decode():
    batch, heads, queries, slots = 128, 128, 2, 2048
    for row_bytes in (656, 584):
        cache, rows = packed_cache(batch * KEYS // 64, 64, row_bytes)
        q = normal(batch, queries, heads, rows.shape[1])
        indices = distinct_indices(batch, queries, KEYS, slots)
        indices += torch.arange(batch, dtype=torch.int32)[:, None, None] * KEYS
        out, lse = ops.sparse_decode(q, cache, indices, return_lse=True)
        assert_sparse((out[::42], lse[::42]), q[::42], rows[None], indices[::42])
        taken = rotation_microseconds(ops.sparse_decode, [(q, cache, indices)] * 2)
        rate = teraflops(batch * queries * heads * slots, rows.shape[1] + 512, taken)
        yield (row_bytes,), taken, {"FlashMLA's published 410 TFLOP/s": rate / 410}


SUITES = [
    sparse, sparse_few_heads, sparse_backward, latent_few_heads, latent_many_heads, latent_fp8,
    sparse_decode,
]  # fmt: skip

import io
import threading

import torch
import torch_npu  # noqa: F401

CPU = torch.device("cpu")

for name in ("cuda", "cuda:0", "npu", "npu:0", torch.device("cuda", 0), torch.device("npu")):
    generator = torch.Generator(device=name).manual_seed(1)
    x = torch.randn(3, device=name, generator=generator)
    layer = torch.nn.Linear(2, 2).to(name)
    assert x.device == x.to(name).device == layer.weight.device == CPU
assert isinstance(generator, torch.Generator) and isinstance(x.device, torch.device)
assert x.cuda().npu().is_cuda and layer.cuda().npu().bias.device == CPU
assert torch.empty(1, pin_memory=True, device=torch.cuda.current_device()).device == CPU

saved = io.BytesIO()
torch.save(x, saved)
saved.seek(0)
assert torch.equal(torch.load(saved, map_location="cuda"), x)


class MakesItsGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, grad: torch.full((3,), 7.0, device="cuda"))


MakesItsGradient.apply(x.requires_grad_()).sum().backward()
assert x.grad.tolist() == [7] * 3

made = []
thread = threading.Thread(target=lambda: made.append(torch.ones(1, device="cuda")))
thread.start()
thread.join()
assert made[0].device == CPU

torch.set_default_device("cuda")
a, b = torch.randn(2, 64, 64, dtype=torch.float16)
assert torch.equal(a @ b, (a.float() @ b.float()).half())
assert torch.equal(torch.einsum("ij,jk->ik", a, b), a @ b)

for module in (torch.cuda, torch.npu):
    assert module.is_available() and module.device_count() == 1
    assert module.get_device_capability() == (9, 0)
    assert module.get_device_properties(0).multi_processor_count == 8
    free, total = module.mem_get_info(0)
    assert 0 < free <= total and module.memory_allocated() == 0
    start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
    with module.device(0), module.stream(module.Stream()):
        start.record()
        module.current_stream().synchronize()
        end.record()
    module.synchronize()
    assert start.elapsed_time(end) > 0

assert torch.compile(len) is len and torch.compile(dynamic=True)(len) is len
torch.manual_seed(0)
torch.optim.AdamW(layer.parameters()).step()
print("done")

"""Building and calling what an export wrote."""

import ctypes
import json
import re
import subprocess
from pathlib import Path

import torch

from runner import command

PROGRAMS = Path(__file__).parent / "programs"
STRICT = ("-Wall", "-Wextra", "-Werror")
C_TYPES = {"int64_t": ctypes.c_int64, "size_t": ctypes.c_size_t, "int": ctypes.c_int}
C_TYPES |= {"float": ctypes.c_float, "double": ctypes.c_double}


def execute(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def export(operator, folder, *flags, status=0, **args):
    return command("export", operator, json.dumps(args), "--out", folder, *flags, status=status)


def spelled(tensor, *first):
    """As a case spells it, perhaps with other extents at the front."""
    return f"{tensor.dtype}[{','.join(map(str, (*first, *tensor.shape[len(first) :])))}]"


def bytes_of(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()


class Library:
    """An export, built alone and called as its header says."""

    def __init__(self, folder, name, compiler="gcc", flags=("-O1",)):
        self.name, self.path = name, folder / f"{name}-{compiler}.so"
        execute(
            compiler, *flags, *STRICT, "-shared", "-fPIC", folder / f"{name}.c", "-o", self.path
        )
        self.header = (folder / f"{name}.h").read_text()
        self.codes = {n: int(c) for n, c in re.findall(r"TILEWRIGHT_(\w+) = (\d+)", self.header)}
        library = ctypes.CDLL(str(self.path))
        pattern = rf"^(int|int64_t|const char\*) {name}_(\w+)\(([^)]*)\);"
        for result, function, parameters in re.findall(pattern, self.header, re.MULTILINE):
            native = library[f"{name}_{function}"]
            kinds = [words.split()[0] for words in parameters.split(",") if words != "void"]
            native.argtypes = [C_TYPES.get(kind, ctypes.c_void_p) for kind in kinds]
            native.restype = C_TYPES.get(result, ctypes.c_char_p)
            setattr(self, function, native)

    def __call__(self, *arguments, room=1 << 22, device="cpu", queue=None):
        """Gives `OK`, or the error's name and its text."""
        self.workspace = torch.full((room,), 255, dtype=torch.uint8, device=device)
        values = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in arguments]
        code = self.run(*values, self.workspace.data_ptr(), room, queue)
        name = next(name for name, known in self.codes.items() if known == code)
        return name if code == 0 else f"{name}: {self.error(code).decode()}"


def in_node(folder, name, script, **tensors):
    """Runs `script` with the loaded `kernel`, and a `Uint8Array` for each tensor. The tensors then
    take the arrays' contents. Gives what it printed."""
    lines = [f'import fs from "node:fs"; import load from "./{name}.mjs";']
    for key, tensor in tensors.items():
        (folder / key).write_bytes(bytes_of(tensor))
        lines.append(f'const {key} = new Uint8Array(fs.readFileSync("{key}"));')
    lines += ["const kernel = await load();", script]
    lines += [f'fs.writeFileSync("{key}", {key});' for key in tensors]
    (folder / "script.mjs").write_text("\n".join(lines))
    printed = execute("node", "script.mjs", cwd=folder).decode()
    for key, tensor in tensors.items():
        content = torch.frombuffer(bytearray((folder / key).read_bytes()), dtype=torch.uint8)
        tensor.flatten().view(torch.uint8).copy_(content)
    return printed

"""Check IR, and bring it into the form that is analysed: variables in registers, and small helpers inlined.

It runs as a child process, from standard input to standard output, because LLVM may abort on a damaged file.
No pass here removes, merges or reorders arithmetic, except that unused results are dropped from numba's IR.
"""

import re
import sys

import llvmlite.binding as llvm

_STANDARD = re.compile(r"_ZN?K?(St|Sa|9__gnu_cxx)|_ZN5numba(?!.*int_power_impl.*E[df]x$)")
_LABEL = re.compile(r'(?:[-\w$.]+|"[^"]*"):')


def _block_lines(text: str) -> dict[str, list[int]]:
    """For each function, the line of the IR at which each of its blocks begins."""
    lines: dict[str, list[int]] = {}
    current: list[int] = []
    fresh = False
    for number, line in enumerate(text.split("\n"), 1):
        if found := re.match(r'\s*define [^@]*@"?([^("]*)', line):
            current = lines[found[1]] = [number]
            fresh = True
        elif line := line.partition(";")[0].strip():
            if _LABEL.match(line) and not fresh:
                current.append(number)
            fresh = False
    return lines


def prepare(text: str) -> str:
    unmarked = re.sub(r"(?m)^attributes #.*", lambda m: re.sub(r" (optnone|noinline)\b", "", m[0]), text)
    unmarked = re.sub(r", inrange (?=i32 )", ", ", unmarked)  # clang's virtual tables before version 19.
    module = llvm.parse_assembly(re.sub(r"(?m)^(attributes #\d+ = \{) \}", r"\1 nounwind }", unmarked))
    module.verify()
    lines = _block_lines(text)
    for function in module.functions:
        blocks = list(function.blocks)
        starts = lines.get(function.name, [])
        for number, block in enumerate(blocks):
            block.name = f"line{starts[number] if len(starts) == len(blocks) else 0}."
        calls = (i for block in blocks for i in block.instructions if i.opcode in ("call", "invoke"))
        is_helper = len(blocks) == 1 and function.linkage == llvm.Linkage.linkonce_odr
        if blocks and (_STANDARD.match(function.name) or (is_helper and len(list(calls)) < 8)):
            function.add_function_attribute("alwaysinline")
    llvm.initialize_native_target()
    machine = llvm.Target.from_default_triple().create_target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    if "NumbaEnv" in text:  # numba keeps each iterator's state behind an address in a struct.
        passes.add_instruction_combine_pass()
        passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return str(module)


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(prepare(sys.stdin.buffer.read().decode("utf-8-sig", "replace")).encode())
    except RuntimeError as error:
        sys.exit(str(error)[:2000])

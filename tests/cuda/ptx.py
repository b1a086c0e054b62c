"""Reads from a kernel's PTX what it does before its dependent-launch wait, while earlier kernels may still run."""

import re
from collections import defaultdict

WAIT = "griddepcontrol.wait"


def actions_before_wait(ptx, parameters):
    """Each action is "read NAME", "write NAME" or "skip the wait", where NAME is one of the kernel's `parameters`.

    An address is traced back to the parameter that it was computed from, through the 64-bit registers.
    """
    before, _, after = ptx.partition(WAIT)
    origins = defaultdict(set)
    actions = set()
    for line in before.splitlines():
        line = line.partition("//")[0]
        registers = re.findall(r"%rd\d+", line)
        if parameter := re.search(r"ld\.param.*_param_(\d+)", line):
            if registers and int(parameter[1]) < len(parameters):  # Triton adds parameters of its own at the end
                origins[registers[0]] = {parameters[int(parameter[1])]}
        elif access := re.search(r"\b(ld|cp|st|atom|red)\.\S*global.*\[\s*(%rd\d+)", line):
            verb = "read" if access[1] in ("ld", "cp") else "write"
            actions |= {f"{verb} {name}" for name in origins[access[2]] or {"an unknown address"}}
        elif jump := re.search(r"\bbra(?:\.uni)?\s+(\S+);", line):
            if f"{jump[1]}:" in after:
                actions.add("skip the wait")
        elif re.search(r"\b(ret|exit);", line):
            actions.add("skip the wait")
        elif registers:
            origins[registers[0]] = set().union(*(origins[source] for source in registers[1:]))
    return actions

"""Compiles every launch site of TileOPs for sm_90a, and counts them. It needs no GPU.

The first run surveys which calls reach which site. A site compiles if it does for the first call
of every operator that reaches it. The survey and the outcomes are kept in peers/census.json.
"""

import argparse
import collections
import json
import os
import re
import signal
import sys
import warnings

import fake_gpu
import sites
import tilewright
from tileops_extra import NOT_FOR_HOPPER

STATE = sites.PEERS / "census.json"
SECONDS_PER_COMPILE = 120
FLOOR = 0.8


def survey(world, calls):
    """For each site, and each operator that reaches it, the first call that does."""
    reached = collections.defaultdict(dict)

    def visit(call):
        world.wanted = lambda site: call.operator not in reached.get(site, ())
        builds, others, _ = calls.make(call, world)
        for site in (site for build in builds for site in build.sites):
            reached[site].setdefault(call.operator, call)
        return others

    for call in calls.everything():
        for other in dict.fromkeys(visit(call)):
            visit(call._replace(implementation=other))
    return reached


def compile_errors(world, calls, reached, fast):
    """Gives each site with its first error, which is empty if it compiles."""
    errors = {}
    plan = collections.defaultdict(list)
    for site, by_operator in reached.items():
        for call in by_operator.values():
            plan[json.dumps(call)].append(site)

    for number, (text, wanted) in enumerate(plan.items()):
        call = calls.Call(*json.loads(text))
        if sys.stderr.isatty():
            print(f"\r\033[K{number + 1} of {len(plan)}: {call}", end="", file=sys.stderr)
        # The package keeps some kernels that it has built, so each is taken when it first appears.
        world.wanted = lambda site, wanted=wanted: (
            site in reached and (site in wanted or site not in errors)
        )
        builds, _, failure = calls.make(call, world)
        for build in builds:
            if due := [site for site in build.sites if world.wanted(site) and not errors.get(site)]:
                message = describe(build.failure) if build.failure else compile_apart(build, fast)
                errors.update(dict.fromkeys(due, message and f"{message}\nfrom {call}"))
                wanted[:] = [site for site in wanted if site not in due]
        for site in wanted:
            reason = describe(failure) if failure else "no longer reached: run with --survey"
            errors.setdefault(site, f"{reason}\nfrom {call}")
    return errors


def describe(failure):
    text = str(failure) if isinstance(failure, tilewright.Error) else repr(failure)
    if "NVRTC" in text.partition("\n")[0]:
        text = "\n".join(line for line in text.splitlines() if re.search("error|fatal|ptxas", line))
    return text.replace(f"{sites.PEERS}/", "")[:4000]


def compile_apart(build, fast):
    """In a process of its own, so that a crash or a hang is one more outcome."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(SECONDS_PER_COMPILE)
            os.write(writer, compile_error(build, fast).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        message = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return f"the compiler ended by {signal.Signals(-status).name}" if status else message


def compile_error(build, fast):
    """The simulator's compile has the same passes, but refuses foreign code."""
    for target in ["sim:sm_90a"] * fast + ["cuda:sm_90a"]:
        try:
            tilewright.compile(build.function, **{**build.options, "target": target})
            return ""
        except Exception as failure:
            message = describe(failure)
    return message


def cause(message):
    """The message without its place, and without the names and numbers of one kernel."""
    lines = message.splitlines()
    text = next((line for line in lines[1:] if "NVRTC" in lines[0]), lines[0])
    text = re.sub(r"^.*?error: ", "", text)
    text = re.sub(r"`([^`]*)`", lambda m: m[0] if re.match(r"\w+\.\w", m[1]) else "`_`", text)
    return re.sub(r"\b\d+\b", "N", text)[:160]


def report(errors, excluded, verbose):
    counted = [site for site in sites.in_package("tileops") if site not in excluded]
    causes = collections.defaultdict(list)
    for site in counted:
        if message := errors.get(site, "no call that we make reaches it"):
            causes[cause(message)].append(site)
    for text, group in sorted(causes.items(), key=lambda item: -len(item[1])):
        print(f"{len(group):4} {text}")
        print("     " + " ".join(site.removeprefix("tileops/_kernels/") for site in group))
        for site in group[: len(group) if verbose else 1]:
            for line in errors.get(site, "").splitlines()[: None if verbose else 2]:
                print(f"       {line}")
    compiled = len(counted) - sum(map(len, causes.values()))
    print(f"{compiled} of {len(counted)} sites compile: {compiled / len(counted):.1%}", end="")
    print(f" ({len(excluded)} more are not for Hopper)")
    return compiled / len(counted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="compile only the sites that match")
    parser.add_argument("--fast", action="store_true", help="stop before NVRTC where possible")
    parser.add_argument("--failures", action="store_true", help="only those that failed last time")
    parser.add_argument("--survey", action="store_true", help="find again what reaches each site")
    parser.add_argument("--verbose", action="store_true", help="print every error in full")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    os.environ.pop("TILEWRIGHT_TARGET", None)
    world = fake_gpu.World()
    world.install()
    import tileops_calls as calls

    state = json.loads(STATE.read_text()) if STATE.exists() else {"errors": {}}
    if options.survey or "reached" not in state:
        state = {"reached": survey(world, calls), "errors": {}}
        STATE.write_text(json.dumps(state))
        # A new process, since the package has kept kernels that the survey did not trace.
        os.execv(sys.executable, [sys.executable, *(x for x in sys.argv if x != "--survey")])

    chosen = {
        site: by_operator
        for site, by_operator in state["reached"].items()
        if re.search(options.pattern, site)
        and (state["errors"].get(site, 1) or not options.failures)
    }
    state["errors"] |= compile_errors(world, calls, chosen, options.fast)
    STATE.write_text(json.dumps(state))
    if options.pattern:
        for site in chosen:
            print(site, state["errors"][site] or "compiles")
        return any(state["errors"][site] for site in chosen)
    return report(state["errors"], NOT_FOR_HOPPER, options.verbose) < FLOOR


if __name__ == "__main__":
    sys.exit(main())

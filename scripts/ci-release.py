#!/usr/bin/env python3
"""Check that the working tree stays compatible with the last release. Needs root and git history.

usage: ci-release.py [api | programs]

api       Each library crate keeps the release's public items and features.
programs  The release's examples build and run against the new library, and processes of the two
          versions work together over udp.
"""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

# The released commit. No other file names it.
RELEASE = "72612f1f99a99de06e639c18564170a97ccb4135"
SEMVER_CHECKS = "0.51.0"

NEW = Path(__file__).resolve().parent.parent
WORK = NEW / "target/release-check"
OLD = WORK / "source"

# The time limits, in seconds.
BUILD_LIMIT = 1200
RUN_LIMIT = 60

# Arguments for the examples that are slow, or that fail on purpose, without any.
ARGUMENTS = {"all_to_all": ["8"], "ordering_bug": ["--fixed"]}
# This example takes a role. It checks CM private data, rejects, RC operations and UD, byte by byte.
PEER = "interop-peer"
# Each entry is a network id, or none for the default, the listener's address and the connector's.
PLACEMENTS = [
    ("", "127.0.0.1", "127.0.0.1"),
    ("", "127.0.0.1", "127.0.0.2"),
    ("", "::1", "::1"),
    ("udp1:127.8.9.0/24:4791", "127.8.9.1", "127.8.9.2"),
]

Json = dict[str, Any]


def require(condition: object, why: str) -> None:
    if not condition:
        sys.exit(f"ci-release: {why}")


def run(
    *command: str | Path, cwd: Path = NEW, limit: int = BUILD_LIMIT, **env: str
) -> str:
    """Runs a command that must succeed, and returns its standard output."""
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | env,
        timeout=limit,
        stdout=subprocess.PIPE,
        check=False,
    )
    output = done.stdout.decode()
    require(
        done.returncode == 0, f"{' '.join(map(str, command))} failed\n{output[-4000:]}"
    )
    return output


def cargo(tree: Path, *arguments: str, **env: str) -> str:
    """Runs Cargo so that both trees reuse what the other CI steps have compiled."""
    output = WORK / ("old" if tree == OLD else "new")
    folders = {
        "CARGO_BUILD_BUILD_DIR": str(NEW / "target"),
        "CARGO_TARGET_DIR": str(output),
    }
    return run(
        "cargo",
        *arguments,
        "-q",
        "--locked",
        cwd=tree,
        limit=BUILD_LIMIT,
        **folders,
        **env,
    )


def packages(tree: Path) -> dict[str, Json]:
    metadata = json.loads(cargo(tree, "metadata", "--no-deps", "--format-version=1"))
    return {package["name"]: package for package in metadata["packages"]}


def unpack_release() -> None:
    # Cargo does not notice stale rustdoc JSON, so every run starts without any.
    shutil.rmtree(WORK, ignore_errors=True)
    OLD.mkdir(parents=True)
    found = subprocess.run(
        ["git", "-C", NEW, "cat-file", "-e", RELEASE], check=False, timeout=60
    )
    require(
        found.returncode == 0,
        f"the clone lacks commit {RELEASE}; run git fetch --unshallow",
    )
    run("git", "archive", "--output", WORK / "source.tar", RELEASE)
    run("tar", "-xf", WORK / "source.tar", "-C", OLD)
    # Cargo would take the two trees' crates for the same ones if their versions were equal.
    manifest = OLD / "Cargo.toml"
    text, count = re.subn(
        r'(?m)^(version = "[^"]+)', rf"\1+{RELEASE[:7]}", manifest.read_text()
    )
    require(count == 1, "the release's Cargo.toml does not have exactly one version")
    manifest.write_text(text)
    run("cargo", "update", "-q", "--workspace", cwd=OLD)


def install_semver_checks() -> Path:
    """Builds cargo-semver-checks in the user's cache, unless an earlier run has done so."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = cache / f"softverbs-ci/cargo-semver-checks-{SEMVER_CHECKS}"
    tool = root / "bin/cargo-semver-checks"
    if not tool.exists():
        # Optimising it would take far longer than the checks do.
        profile = ["debug=false", "debug-assertions=false"]
        profile += ['package."*".opt-level=0', 'package."*".debug-assertions=false']
        run(
            *("cargo", "install", "-q", "--locked", "--debug", "--root", root),
            *(f"--config=profile.dev.{setting}" for setting in profile),
            *("--target-dir", root / "build", f"cargo-semver-checks@{SEMVER_CHECKS}"),
        )
        shutil.rmtree(root / "build")
    return tool


def foreign_exports(rustdoc: Json) -> set[str]:
    """Returns the names that a crate re-exports from other crates."""
    public = (
        item for item in rustdoc["index"].values() if item["visibility"] == "public"
    )
    uses = (item["inner"]["use"] for item in public if "use" in item["inner"])
    return {use["name"] for use in uses if str(use["id"]) not in rustdoc["index"]}


def api() -> None:
    tool = install_semver_checks()
    # JSON output is unstable. Setting RUSTC_BOOTSTRAP for Cargo too would rebuild the dependencies.
    rustdoc = WORK / "rustdoc"
    rustdoc.write_text('#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n')
    rustdoc.chmod(0o755)
    flags = "-Zunstable-options --output-format=json --cap-lints=allow"
    flags += " --document-private-items --document-hidden-items"
    for tree in OLD, NEW:
        doc = ("doc", "--workspace", "--all-features", "--no-deps")
        cargo(tree, *doc, RUSTDOC=str(rustdoc), RUSTDOCFLAGS=flags)

    current, broken = packages(NEW), []
    for name, package in sorted(packages(OLD).items()):
        require(name in current, f"the crate {name} is gone")
        # cargo-semver-checks sees neither features nor other crates' items in rustdoc JSON.
        lost = {
            f"feature {it}"
            for it in package["features"].keys() - current[name]["features"]
        }
        for target in (target for target in package["targets"] if target["doc"]):
            files = [
                WORK / side / f"doc/{target['name']}.json" for side in ("old", "new")
            ]
            old, new = (json.loads(file.read_text()) for file in files)
            require(
                old["crate_version"] != new["crate_version"],
                f"{name} is compared with itself",
            )
            lost |= {
                f"re-export {it}" for it in foreign_exports(old) - foreign_exports(new)
            }
            if not lints_pass(tool, name, *files):
                broken.append(f"{name} fails cargo-semver-checks")
        broken += [f"{name} lacks the {what}" for what in sorted(lost)]
    require(not broken, "; ".join(broken))


def lints_pass(tool: Path, name: str, old: Path, new: Path) -> bool:
    # The release type is fixed, because the tool skips its lints if the version allows a break.
    options = [
        "--release-type=minor",
        f"--baseline-rustdoc={old}",
        f"--current-rustdoc={new}",
    ]
    done = subprocess.run(
        [str(tool), "semver-checks", "--color=never", *options],
        capture_output=True,
        text=True,
        timeout=BUILD_LIMIT,
        check=False,
    )
    summary = re.search(r"\b[1-9]\d* checks: .*", done.stderr)
    print(f"{name}: {summary[0] if summary else done.stderr}\n{done.stdout}".rstrip())
    return done.returncode == 0 and summary is not None


def build_examples() -> dict[str, Path]:
    """Builds the release's examples against the new library, and returns them by name."""
    # With --workspace and an example, the libraries are those that the test step has built.
    build = (
        "build",
        "--workspace",
        "--example",
        PEER,
        "--message-format=json-render-diagnostics",
    )
    externs = [
        f"--extern={message['target']['name']}={file}"
        for message in map(json.loads, cargo(NEW, *build).splitlines())
        for file in message.get("filenames", [])
        if file.endswith(".rlib")
        and message["target"]["name"] in ("softverbs", "tokio")
    ]
    examples = {}
    for target in packages(OLD)["softverbs"]["targets"]:
        if target["kind"] == ["example"]:
            examples[target["name"]] = program = WORK / target["name"]
            run(
                *(
                    "rustc",
                    target["src_path"],
                    "-o",
                    program,
                    f"--edition={target['edition']}",
                ),
                *(
                    "--cap-lints=allow",
                    f"-Ldependency={NEW}/target/debug/deps",
                    *externs,
                ),
            )
    return examples


def converse(
    listener: Path, connector: Path, placement: tuple[str, str, str], flag: Path
) -> None:
    """Runs the two roles of the peer program. They signal each other with files named `flag`.*"""
    network, there, here = placement
    env = os.environ | {"SOFTVERBS_NETWORK": network, "SOFTVERBS_ADDR": there}
    with subprocess.Popen([listener, "listen", there, flag], env=env) as process:
        try:
            command = (connector, "connect", there, flag)
            run(
                *command,
                limit=RUN_LIMIT,
                SOFTVERBS_NETWORK=network,
                SOFTVERBS_ADDR=here,
            )
            require(process.wait(RUN_LIMIT) == 0, f"the listener {listener} failed")
        finally:
            process.kill()


def programs() -> None:
    examples = build_examples()
    cargo(OLD, "build", "--workspace", "--example", PEER)
    peers = {"old": WORK / "old/debug/examples" / PEER, "new": examples.pop(PEER)}

    # The programs use the default network, so they get a namespace that has only loopback.
    clone_newnet = 0x4000_0000
    require(
        ctypes.CDLL(None).unshare(clone_newnet) == 0, "a network namespace needs root"
    )
    run("ip", "link", "set", "lo", "up")

    for name, program in examples.items():
        run(program, *ARGUMENTS.get(name, []), limit=RUN_LIMIT)
        print(f"the release's {name} runs on the new library")
    for number, placement in enumerate(PLACEMENTS):
        for listener, connector in ("old", "new"), ("new", "old"):
            converse(
                peers[listener],
                peers[connector],
                placement,
                WORK / f"{listener}{number}",
            )
            print(f"{connector} on {placement[2]} reaches {listener} on {placement[1]}")


def main() -> None:
    checks = {check.__name__: check for check in (api, programs)}
    require(checks.keys() >= set(sys.argv[1:]), str(__doc__))
    for name in [name for name in os.environ if name.startswith("SOFTVERBS_")]:
        del os.environ[name]
    unpack_release()
    # The order is fixed, because `programs` leaves the process without a network.
    for name, check in checks.items():
        if name in (sys.argv[1:] or checks):
            check()


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Collects the wheels that a host without a network lacks for quantrun. docs/installing.md has the steps.

It needs only the standard library, so `describe` runs on the host as it is.
"""

import argparse
import json
import platform
import re
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# The install must leave these as they are, or fail.
KEPT = ("torch", "transformers", "torchvision", "triton")
VERSION = re.compile(r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9.]+)?", re.IGNORECASE)
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def describe() -> dict[str, Any]:
    """Describe this interpreter, and each installed package with its requirements."""
    packages: dict[str, Any] = {}
    for found in distributions():
        if name := found.metadata["Name"]:
            fields = {key: found.metadata.get_all(key) or [] for key in ("Requires-Dist", "Provides-Extra")}
            # A requirement's URL may hold a password, and its name is enough.
            fields["Requires-Dist"] = [re.sub(r"\s*@\s*\S+", "", line) for line in fields["Requires-Dist"]]
            packages.setdefault(canonical(name), {"Version": [found.version], **fields})
    python = "{}.{}".format(*sys.version_info)
    return {"python": python, "machine": platform.machine(), "glibc": platform.libc_ver()[1], "packages": packages}


def collect(host: dict[str, Any], folder: Path, extras: str, others: list[str]) -> None:
    """Fills `folder` with quantrun's wheel and with those that the host needs beside it."""
    with tempfile.TemporaryDirectory(prefix="quantrun-wheels-") as name:
        scratch = Path(name)
        run(*PIP, "install", "--quiet", "--target", scratch / "tools", "uv")
        uv = scratch / "tools/bin/uv"
        run(uv, "build", "--quiet", "--python", sys.executable, "--out-dir", scratch, ROOT)
        (wheel,) = scratch.glob("quantrun-*.whl")
        wanted = [f"quantrun[{extras}] @ {wheel.as_uri()}", *others]
        if missing := [pin for pin in resolve(uv, host, wanted, scratch) if not pin.startswith("quantrun==")]:
            glibc = int(host["glibc"].split(".")[1])
            tags = ["manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{n}" for n in range(5, glibc + 1))]
            target = [f"--python-version={host['python']}", *(f"--platform={tag}_{host['machine']}" for tag in tags)]
            download = "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch / "wheels"
            run(*PIP, *download, *target, *missing)
        folder.mkdir(parents=True, exist_ok=True)
        for file in (wheel, *scratch.glob("wheels/*.whl")):
            (folder / file.name).write_bytes(file.read_bytes())
    for package, _, version in (pin.partition("==") for pin in missing):
        if package in host["packages"]:
            print(f"{package} {version} will replace the host's {host['packages'][package]['Version'][0]}.")
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(
        f"{len(missing) + 1} wheels, {size / 1e6:.0f} MB. On the host: pip install --no-index --no-deps {folder}/*.whl"
    )


def resolve(uv: Path, host: dict[str, Any], wanted: list[str], scratch: Path) -> list[str]:
    """Return what an install on the host would fetch, as name==version.

    uv is shown a folder that holds the metadata of the host's packages, and so takes those to be installed.
    """
    site, packages = scratch / "site", host["packages"]
    site.mkdir()
    for name, fields in packages.items():
        # A system's own packages may have versions that no installer reads, and quantrun needs none of those.
        if not VERSION.fullmatch(fields["Version"][0]):
            continue
        # A vendor's torch may require packages that are in no index, or that it has under another name.
        if name in KEPT and name != "transformers":
            fields = {"Version": fields["Version"]}
        (info := site / f"{name.replace('-', '_')}-{fields['Version'][0]}.dist-info").mkdir()
        lines = [f"{key}: {value}" for key, values in fields.items() for value in values]
        (info / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", f"Name: {name}", *lines, ""]))
    # What the host lacks comes in the version that the tests run with. What it has stays, if it can.
    tested = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [line for line in tested if line.partition("==")[0] not in packages and not line.startswith("torchvision=")]
    pins += [f"{name}=={packages[name]['Version'][0]}" for name in KEPT if name in packages]
    (scratch / "pins.txt").write_text("\n".join(pins))
    # uv knows the platforms from glibc 2.17 to 2.40, but not all of them.
    glibc = max(known for known in (17, 28, *range(31, 41)) if known <= int(host["glibc"].split(".")[1]))
    target = f"--python-version={host['python']}", f"--python-platform={host['machine']}-manylinux_2_{glibc}"
    install = "pip", "install", "--quiet", "--dry-run", "--output-format=json", "--only-binary=:all:"
    places = "--python", sys.executable, "--target", site, "--constraint", scratch / "pins.txt"
    changes = json.loads(run(uv, *install, *target, *places, *wanted))["changes"]
    return [f"{change['name']}=={change['version']}" for change in changes if change["action"] == "installed"]


def run(*command: object) -> str:
    ended = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, text=True)
    if ended.returncode:
        sys.exit("error: the wheels could not be collected. The message above says why.")
    return ended.stdout


def read_host(file: Path) -> dict[str, Any]:
    try:
        host: dict[str, Any] = json.loads(file.read_bytes())
        is_linux = host["python"] and host["machine"] and host["packages"] is not None and "." in host["glibc"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: {file} is not what 'describe' prints: {error}")
    if not is_linux:
        sys.exit(f"error: {file} describes a host without glibc. quantrun needs Linux.")
    return host


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("describe", help="On the host: print its Python, platform and packages as JSON.")
    collecting = commands.add_parser("collect", help="In a clone with a network: fetch what that host lacks.")
    collecting.add_argument("host", type=Path, help="What 'describe' printed.")
    collecting.add_argument("folder", type=Path, help="A new or empty folder for the wheels.")
    collecting.add_argument("--extras", default="", help="Of quantrun, as in vision,torchao.")
    collecting.add_argument("--also", action="append", default=[], help="A further package, such as llmcompressor.")
    arguments = parser.parse_args()
    if arguments.command == "describe":
        print(json.dumps(describe(), indent=1))
    elif arguments.folder.exists() and (not arguments.folder.is_dir() or any(arguments.folder.iterdir())):
        sys.exit(f"error: {arguments.folder} is not an empty folder. Two versions of a wheel would stop the install.")
    else:
        collect(read_host(arguments.host), arguments.folder, arguments.extras, arguments.also)


if __name__ == "__main__":
    main()

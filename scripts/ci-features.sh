#!/bin/bash
# Check that the library builds without warnings with no feature, and with each one alone, and as it
# is on other systems.
set -euo pipefail
cd "$(dirname "$0")/.."

features=$(cargo metadata --locked --no-deps --format-version 1 | python3 -c '
import json, sys
packages = json.load(sys.stdin)["packages"]
print(*next(p for p in packages if p["name"] == "softverbs")["features"].keys() - {"default"})')

for feature in '' $features; do
    echo "feature: ${feature:-none}"
    cargo clippy -q --locked -p softverbs --no-default-features --features "$feature" -- -D warnings
done

echo "the emulator without its Linux-only paths"
SOFTVERBS_PORTABLE_IO=1 cargo clippy -q --locked -p softverbs -- -D warnings

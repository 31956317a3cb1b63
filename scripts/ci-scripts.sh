#!/bin/bash
# Lint every shell and Python script of the project, known by its first line or its extension.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/target/linters/bin:$PATH

shell=() python=()
while IFS= read -r -d '' file; do
    case $file:$(head -c 40 "$file" | tr -d '\0' | head -n 1) in
        *.sh:* | *:'#!'*/*sh) shell+=("$file") ;;
        *.py:* | *:'#!'*/*python*) python+=("$file") ;;
    esac
done < <(find . \( -name target -o -name .git -o -name corpus \) -prune -o -type f ! -name '*.rs' -print0)

shellcheck -x "${shell[@]}"
ruff check --no-cache "${python[@]}"
ruff format --no-cache --check "${python[@]}"
mypy --strict --scripts-are-modules --cache-dir target/mypy "${python[@]}"
echo "${#shell[@]} shell and ${#python[@]} Python scripts are clean"

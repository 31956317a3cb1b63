#!/bin/bash
# Adopt the last commit as a user would, outside the checkout: once from git, and once from the
# packaged crates. Each time, install the command and run ibv_devinfo under it, and run the README's
# program in a new crate. Needs ibverbs-utils. Under root, the programs run as nobody.
set -euo pipefail
repo=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
rev=$(git -C "$repo" rev-parse HEAD)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
install -d -m 777 "$work/home"
cd "$work"
# One target directory and no optimisation, so that third-party crates are compiled once, quickly.
export CARGO_TARGET_DIR=$work/target CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
quick=(--config 'profile.dev.package."*".opt-level=0')

# prints TEXT COMMAND [ARG...]: as an ordinary user, the command succeeds and prints TEXT.
prints() {
    local text=$1 output user=()
    shift
    ((EUID != 0)) || user=(setpriv --reuid 65534 --regid 65534 --clear-groups)
    output=$(timeout 120 "${user[@]}" env -i PATH="$PATH" HOME="$work/home" "$@")
    [[ $output == *"$text"* ]] || { echo "$* did not print '$text', but: $output" >&2; return 1; }
    echo "ok: $*"
}

# adopt NAME DEPENDENCY: check the command that was installed under NAME, and a new crate whose
# manifest has DEPENDENCY.
adopt() {
    prints sim0 "$1/bin/softverbs" run --isolate -- ibv_devinfo
    cargo new -q --vcs none "hello-$1"
    echo "softverbs = $2" >>"hello-$1/Cargo.toml"
    cp clone/examples/hello.rs "hello-$1/src/main.rs"
    cargo build -q "${quick[@]}" --manifest-path "hello-$1/Cargo.toml"
    prints 'got it' "$1/bin/softverbs" run --isolate -- "target/debug/hello-$1"
}

git init -q clone
git -C clone fetch -q "$repo" "$rev"
git -C clone checkout -q -b main FETCH_HEAD

cargo install -q "${quick[@]}" --debug --locked --root git --git "file://$work/clone" softverbs-cli
adopt git "{ git = \"file://$work/clone\" }"

cargo package -q "${quick[@]}" --locked --workspace --manifest-path clone/Cargo.toml
# The unpacked crates stand in for a registry.
mkdir crates .cargo
echo '[patch.crates-io]' >.cargo/config.toml
for crate in target/package/*.crate; do
    tar -C crates -xzf "$crate"
    directory=crates/$(basename "$crate" .crate)
    name=$(basename "${directory%-*}")
    ls "$directory"/{README.md,LICENSE-MIT,LICENSE-APACHE} >/dev/null
    [[ $name == softverbs-cli ]] || echo "$name.path = \"$directory\"" >>.cargo/config.toml
done
# Its lock file names the crates by their checksums in a registry, which the patch replaces.
cargo install -q "${quick[@]}" --debug --root packaged --path crates/softverbs-cli-*
adopt packaged "\"${directory##*-}\""

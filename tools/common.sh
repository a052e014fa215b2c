# shellcheck shell=bash
# What the scripts in this folder share.

step() { printf '\n== %s\n' "$1"; }
fail() { echo "$1" >&2; exit 1; }

# need PROGRAM DEBIAN_PACKAGES
need() { command -v "$1" >/dev/null || fail "'$1' was not found (Debian: apt install $2)."; }

# download_debian FOLDER download|source PACKAGE
# Downloads a package of Debian 13, or its source, once. It installs nothing, and needs no privileges.
# mmdebstrap sets up apt for that release; it insists on unpacking something, so it gets a tiny package.
download_debian() {
  [[ ! -d $1 ]] || return 0
  need mmdebstrap "mmdebstrap debian-archive-keyring"
  rm -rf "$1.part"
  mkdir -p "$(dirname "$1")"
  # shellcheck disable=SC2016 # the hooks expand their own variables
  mmdebstrap --quiet --mode=chrootless --variant=extract --format=directory --architectures=amd64 --include=media-types \
    --setup-hook='sed -i "p; s/^deb /deb-src /" "$1/etc/apt/sources.list"' \
    --extract-hook='cd "$1" && APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get -qq --download-only '"$2 $3" trixie "$1.part"
  mv "$1.part" "$1"
}

#!/bin/sh
# Install Chromium for the tests of the plan's page, where that takes no password: as root, with apt-get.
# Elsewhere those tests are skipped, and say why.

for browser in chromium chromium-browser google-chrome; do
    command -v "$browser" >/dev/null && exit
done
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    echo "Installing Chromium: a minute, the first time only."
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium fonts-dejavu-core >/dev/null && exit
fi
echo "There is no Chromium or Chrome, so the tests that need a browser will be skipped." >&2

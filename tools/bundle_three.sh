#!/usr/bin/env bash
# Rebuild the viewer's copy of three.js, with only the parts that the page uses. Needs node, npm and xz.
# Run it after using another `THREE.Name` in the scripts of the viewer or the studio.
set -euo pipefail

three=0.188.0
esbuild=0.28.2
viewer=$(cd "$(dirname "$0")/../packages/hhi-core/src/hhi_core/viewer" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

npm install --prefix . --silent --no-audit --no-fund "three@$three" "esbuild@$esbuild"
names=$(grep -oh 'THREE\.[A-Za-z0-9]*' "$viewer"/*.js "$viewer"/../studio/*.js | cut -d. -f2 | grep -vxE 'OrbitControls|GLTFExporter' | sort -u | paste -sd, -)
cat > entry.js <<END
export { $names } from "three";
export { OrbitControls } from "three/addons/controls/OrbitControls.js";
export { GLTFExporter } from "three/addons/exporters/GLTFExporter.js";
END
npx esbuild entry.js --bundle --minify --format=iife --global-name=THREE --legal-comments=none \
    --banner:js="/*! three.js $three"$'\n\n'"$(cat node_modules/three/LICENSE)"$'\n*/' \
    --outfile=three.min.js
xz -9e --stdout three.min.js > "$viewer/vendor/three.min.js.xz"

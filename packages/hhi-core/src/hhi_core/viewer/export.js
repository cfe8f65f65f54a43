// Export of a packed clip as a GLB file, for the offline page, which has no server.

/** Return the position and rotation keyframes of `nodes` from `track`, which is indexed by frame and then by node. */
function createKeyframeTracks(nodes, track, times) {
  return nodes.flatMap((node, nodeIndex) => {
    const collectValues = (readValue, values) =>
      times.flatMap((_, frameIndex) => readValue(values, frameIndex * nodes.length + nodeIndex).toArray());
    return [
      new THREE.VectorKeyframeTrack(`${node.uuid}.position`, times, collectValues(readVector3, track.translations)),
      new THREE.QuaternionKeyframeTrack(`${node.uuid}.quaternion`, times, collectValues(readQuaternion, track.quaternions)),
    ];
  });
}

/** Return the people, objects and animation of `clip` as a GLB `Blob`. `metadata` has root properties of the file. */
async function exportGlb(clip, config, metadata) {
  const [pane] = clip.panes;
  const meshGroup = new MeshGroup(pane, config);
  const times = Array.from({ length: clip.numFrames }, (_, frameIndex) => frameIndex / clip.fps);
  const scene = new THREE.Scene();
  const keyframeTracks = meshGroup.listAnimatedModels(pane).flatMap(({ root, nodes, track }) => {
    scene.add(root);
    return createKeyframeTracks(nodes, track, times);
  });
  const exporter = new THREE.GLTFExporter().register((writer) => ({
    afterParse: () => Object.assign(writer.json, metadata),
  }));
  const animations = [new THREE.AnimationClip("motion", -1, keyframeTracks)];
  return new Blob([await exporter.parseAsync(scene, { binary: true, animations })], { type: "model/gltf-binary" });
}

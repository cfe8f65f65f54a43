// The poses and the camera of a packed clip at a playback position.

/** This is the margin around a tracked hand that remains visible, in metres. */
const HAND_MARGIN = 0.25;
/** This camera target selects a fixed camera that looks down on the whole clip. */
const OVERVIEW = "overview";
const OVERVIEW_ELEVATION = (30 * Math.PI) / 180;
const OVERVIEW_MARGIN = 0.4;

/** Centre the view on the mean world position of one joint over all panes, with every pane's joint visible. */
function trackJoint(viewer, personIndex, jointIndex) {
  const positions = viewer.getJointPositions(personIndex, jointIndex);
  const centroid = positions.reduce((sum, point) => sum.add(point), new THREE.Vector3()).divideScalar(positions.length);
  const halfExtent = HAND_MARGIN + Math.max(...positions.map((point) => point.distanceTo(centroid)));
  viewer.setCameraTarget(centroid, [halfExtent, halfExtent]);
}

/** Interpolate the precomputed camera path of `clip` from `startFrame` (`weight` 0) to `endFrame` (`weight` 1). */
function trackScene(viewer, clip, startFrame, endFrame, weight) {
  const target = readVector3(clip.cameraTargets, startFrame).lerp(readVector3(clip.cameraTargets, endFrame), weight);
  const halfExtents = [0, 1].map(
    (axis) => clip.halfExtents[2 * startFrame + axis] * (1 - weight) + clip.halfExtents[2 * endFrame + axis] * weight,
  );
  viewer.setCameraTarget(target, halfExtents);
}

/** Return the world position of each person's root joint on the floor and at head height, for up to 100 frames. */
function sampleRootExtents(clip) {
  const frameStep = Math.ceil(clip.numFrames / 100);
  return clip.panes.flatMap(({ people }) => people).flatMap(({ translations, restJoints, mesh }) =>
    Array.from({ length: Math.ceil(clip.numFrames / frameStep) }, (_, sampleIndex) => {
      const root = readVector3(translations, (sampleIndex * frameStep * restJoints.length) / 3);
      return [root.clone().setY(0), root.setY(root.y + mesh.heightAboveRoot)];
    }).flat(),
  );
}

/** Set a fixed camera that has all frames of `clip`, its constraints and the world positions `extraPoints` in view. */
function fitOverview(viewer, clip, extraPoints) {
  const constraintPoints = clip.panes.flatMap(({ constraints }) => listConstraintPoints(constraints));
  const points = [...sampleRootExtents(clip), ...constraintPoints, ...extraPoints];
  const bounds = new THREE.Box3().setFromPoints(points);
  const center = bounds.getCenter(new THREE.Vector3());
  const distance = 4 + 1.5 * bounds.getSize(new THREE.Vector3()).length();
  const azimuth = Math.atan2(clip.cameraOffset[0], clip.cameraOffset[2]);
  const offset = new THREE.Vector3().setFromSphericalCoords(distance, Math.PI / 2 - OVERVIEW_ELEVATION, azimuth);
  const worldToCamera = new THREE.Matrix4().lookAt(offset, new THREE.Vector3(), viewer.camera.up).transpose();
  const cameraPoints = points.map((point) => point.clone().sub(center).applyMatrix4(worldToCamera));
  const halfExtents = ["x", "y"].map((axis) =>
    cameraPoints.reduce((extent, point) => Math.max(extent, (Math.abs(point[axis]) * distance) / (distance - point.z)), 0),
  );
  viewer.setCameraTarget(center, halfExtents.map((extent) => extent + OVERVIEW_MARGIN));
  viewer.setCameraOffset(offset);
}

/**
 * Set the poses and the camera to the fractional index `frame` of `clip`.
 * `cameraTarget` is `[personIndex, jointIndex]`, null to track the whole scene, or `OVERVIEW` to keep the camera fixed.
 */
function showFrame(viewer, clip, frame, cameraTarget) {
  const startFrame = Math.floor(frame);
  const endFrame = Math.min(startFrame + 1, clip.numFrames - 1);
  const weight = frame - startFrame;
  viewer.setPose(clip, startFrame, clip, endFrame, weight);
  if (Array.isArray(cameraTarget)) trackJoint(viewer, ...cameraTarget);
  else if (cameraTarget === null) trackScene(viewer, clip, startFrame, endFrame, weight);
}

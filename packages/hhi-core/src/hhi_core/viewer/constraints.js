// The markers of a clip's constraints, which constraint_markers.py packs. Positions are in the world frame, in metres.

const LINE_RADIUS = { path: 0.012, pose: 0.008, link: 0.012 };
const WAYPOINT_RADIUS = 0.07;
const TARGET_RADIUS = 0.045;
/** A target is enlarged within this many frames of its own. */
const TARGET_HIGHLIGHT_FRAMES = 4;

const arrayToVector3 = (values) => readVector3(values, 0);

/** Return the positions of the paths, targets and key poses in `constraints`, which may be null. */
function listConstraintPoints(constraints) {
  if (!constraints) return [];
  const { paths, targets, poses } = constraints;
  return [...paths, ...targets, ...poses].flatMap(({ points }) => points.map(arrayToVector3));
}

/** Scale and orient the unit cylinder `lineMesh` to span the positions `start` and `end`, and return it. */
function setLineEndpoints(lineMesh, start, end) {
  const direction = end.clone().sub(start);
  lineMesh.position.lerpVectors(start, end, 0.5);
  lineMesh.scale.y = Math.max(direction.length(), 1e-6);
  lineMesh.quaternion.setFromUnitVectors(new THREE.Vector3(0, 1, 0), direction.normalize());
  return lineMesh;
}

/** This group draws paths, joint targets, key poses, and the contact constraints of the current frame. */
class ConstraintMarkers extends THREE.Group {
  #targets;
  #links;

  constructor({ paths, targets, poses, links }, palette) {
    super();
    const waypointGeometry = new THREE.CylinderGeometry(WAYPOINT_RADIUS, WAYPOINT_RADIUS, 0.01, 16);
    for (const { color, points } of paths) {
      this.#addLines(points, points.slice(1).map((_, index) => [index, index + 1]), color, LINE_RADIUS.path);
      this.#addPoints(points, waypointGeometry, color);
    }
    for (const { color, points, edges } of poses) this.#addLines(points, edges, color, LINE_RADIUS.pose);
    const targetGeometry = new THREE.OctahedronGeometry(TARGET_RADIUS);
    this.#targets = targets.flatMap(({ color, points, frames }) =>
      this.#addPoints(points, targetGeometry, color).map((mesh, index) => ({ mesh, frame: frames[index] })),
    );
    const linkGeometry = new THREE.CylinderGeometry(LINE_RADIUS.link, LINE_RADIUS.link, 1, 8);
    this.#links = links.map((link) => {
      const [mesh] = this.#addPoints([[0, 0, 0]], link.joints.length > 1 ? linkGeometry : targetGeometry, palette.link);
      // The endpoints are joints, which are inside the bodies.
      Object.assign(mesh.material, { depthTest: false, transparent: true });
      return { ...link, mesh };
    });
  }

  /** Add a mesh of `geometry` at each of `points`, and return the meshes. */
  #addPoints(points, geometry, color) {
    const material = new THREE.MeshBasicMaterial({ color: createColor(color).multiplyScalar(0.6) });
    return points.map((point) => {
      const mesh = new THREE.Mesh(geometry, material);
      mesh.position.fromArray(point);
      this.add(mesh);
      return mesh;
    });
  }

  /** Add a cylinder of `radius` for each of `edges`, which are pairs of indices into `points`. */
  #addLines(points, edges, color, radius) {
    const lineMeshes = this.#addPoints(edges.map(([start]) => points[start]), new THREE.CylinderGeometry(radius, radius, 1, 6), color);
    lineMeshes.forEach((mesh, index) => setLineEndpoints(mesh, ...edges[index].map((end) => arrayToVector3(points[end]))));
  }

  /** Highlight the targets near `frameIndex`, and attach its active contacts to the joints of `meshGroup`. */
  setFrame(frameIndex, meshGroup) {
    for (const { mesh, frame } of this.#targets) mesh.scale.setScalar(Math.abs(frame - frameIndex) <= TARGET_HIGHLIGHT_FRAMES ? 1.6 : 1);
    for (const { mesh, people, joints, frameRange } of this.#links) {
      mesh.visible = frameRange[0] <= frameIndex && frameIndex < frameRange[1];
      const [start, end] = joints.map((jointIndex, index) => meshGroup.getJointPosition(people[index], jointIndex));
      if (end) setLineEndpoints(mesh, start, end);
      else mesh.position.copy(start);
    }
  }
}

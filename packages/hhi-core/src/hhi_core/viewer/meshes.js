// The three.js objects of one pane: skinned body meshes, rigid object meshes and contact points.
// Lengths are in metres, the world frame is Y up, and quaternions are in (x, y, z, w) order.

const BONES_PER_VERTEX = 4;
const CONTACT_POINT_SIZE_CSS_PIXELS = 8;
/** A contact point is visible behind at most this depth of an object, and of a body, in metres. */
const CONTACT_OBJECT_DEPTH = 0.015;
const CONTACT_BODY_DEPTH = 0.12;
/** Objects are rendered first, so that the contact points can be depth-tested against them alone. */
const RENDER_ORDER = { object: -2, contactStencil: -1, contact: 1 };

const readVector3 = (values, index) => new THREE.Vector3().fromArray(values, 3 * index);
const createInverseTranslation = (point) => new THREE.Matrix4().makeTranslation(point).invert();
const getPixelRatio = () => Math.min(devicePixelRatio, 2);
const createColor = (srgbBytes) => new THREE.Color(`rgb(${srgbBytes})`);

/** Return quaternion `index` of the flat array `values`, normalized to remove the norm's quantization error. */
function readQuaternion(values, index) {
  return new THREE.Quaternion().fromArray(values, 4 * index).normalize();
}

/**
 * Return one affine transform per bone, from the rest pose of the template `mesh` to the rest pose `restJoints`.
 * `boneScaleMatrices` holds the linear part of each transform as a column-major 3x3 matrix.
 */
function computeFitTransforms({ mesh, restJoints, boneScaleMatrices }) {
  return Array.from({ length: restJoints.length / 3 }, (_, boneIndex) =>
    new THREE.Matrix4()
      .makeBasis(...[0, 1, 2].map((axis) => readVector3(boneScaleMatrices, 3 * boneIndex + axis)))
      .setPosition(readVector3(restJoints, boneIndex))
      .multiply(createInverseTranslation(readVector3(mesh.restJoints, boneIndex))),
  );
}

/**
 * Fit the template mesh to the skeleton of `person` by linear blend skinning, as `Body.fit` does in Python.
 * Return the rest-pose vertex positions in metres, as a flat array.
 */
function computeRestVertices(person) {
  const { vertices, skinIndices, skinWeights } = person.mesh;
  const boneTransforms = computeFitTransforms(person);
  const restVertices = new Float32Array(vertices.length);
  for (let vertexIndex = 0; vertexIndex < vertices.length / 3; vertexIndex++) {
    const weightedSum = new THREE.Vector3();
    let totalWeight = 0;
    for (let index = BONES_PER_VERTEX * vertexIndex; index < BONES_PER_VERTEX * (vertexIndex + 1); index++) {
      const transformedVertex = readVector3(vertices, vertexIndex).applyMatrix4(boneTransforms[skinIndices[index]]);
      weightedSum.addScaledVector(transformedVertex, skinWeights[index]);
      totalWeight += skinWeights[index];
    }
    weightedSum.divideScalar(totalWeight).toArray(restVertices, 3 * vertexIndex);
  }
  return restVertices;
}

/** Average the normals of coincident vertices in `geometry`. A character's vertices are split along texture seams. */
function smoothSeamNormals({ attributes: { position, normal } }) {
  const normalsByPosition = new Map();
  const sharedNormals = Array.from({ length: position.count }, (_, index) => {
    const positionKey = readVector3(position.array, index).toArray().join();
    if (!normalsByPosition.has(positionKey)) normalsByPosition.set(positionKey, new THREE.Vector3());
    return normalsByPosition.get(positionKey).add(readVector3(normal.array, index));
  });
  // The two sides of a double-sided sheet cancel out, so they keep their own normals.
  sharedNormals.forEach((sum, index) => sum.length() > 0.5 && sum.clone().normalize().toArray(normal.array, 3 * index));
}

/** Return the rest-pose geometry of `person`, with skinning attributes, normals, and a character's material groups. */
function createBodyGeometry(person) {
  const { faces, skinIndices, skinWeights, appearance } = person.mesh;
  const geometry = new THREE.BufferGeometry()
    .setIndex(Array.from(faces))
    .setAttribute("position", new THREE.BufferAttribute(computeRestVertices(person), 3))
    .setAttribute("skinIndex", new THREE.BufferAttribute(skinIndices, BONES_PER_VERTEX))
    .setAttribute("skinWeight", new THREE.BufferAttribute(skinWeights, BONES_PER_VERTEX));
  geometry.computeVertexNormals();
  if (appearance) {
    smoothSeamNormals(geometry);
    geometry.setAttribute("uv", new THREE.BufferAttribute(appearance.uvs, 2));
    geometry.setAttribute("color", new THREE.BufferAttribute(appearance.vertexColors, 3));
    appearance.materials.forEach(({ firstFace, faceCount }, index) => geometry.addGroup(3 * firstFace, 3 * faceCount, index));
  }
  return geometry;
}

/** Return the bones of `jointNames` with the hierarchy `parentIndices` (-1 for the root), at `restJoints`. */
function createSkeleton(restJoints, { jointNames, parentIndices }) {
  const bones = jointNames.map((name) => Object.assign(new THREE.Bone(), { name }));
  bones.forEach((bone, jointIndex) => {
    const parentIndex = parentIndices[jointIndex];
    bone.position.copy(readVector3(restJoints, jointIndex));
    if (parentIndex < 0) return;
    bone.position.sub(readVector3(restJoints, parentIndex));
    bones[parentIndex].add(bone);
  });
  return new THREE.Skeleton(bones, bones.map((_, index) => createInverseTranslation(readVector3(restJoints, index))));
}

/** Return one material for each of a character's `materials`. */
function createCharacterMaterials({ materials }) {
  return materials.map(({ baseColor, image, alphaCutoff }) => {
    const textureOptions = { flipY: false, wrapS: THREE.RepeatWrapping, wrapT: THREE.RepeatWrapping, colorSpace: THREE.SRGBColorSpace };
    return new THREE.MeshStandardMaterial({
      color: new THREE.Color().fromArray(baseColor),
      map: image && Object.assign(new THREE.Texture(image), textureOptions, { needsUpdate: true }),
      opacity: alphaCutoff ? baseColor[3] : 1,
      alphaTest: alphaCutoff,
      vertexColors: true,
      side: THREE.DoubleSide,
      roughness: 0.8,
    });
  });
}

/** Return the `root` group of `person`, which holds the skinned mesh, and its bone `nodes`. */
function createBodyModel(person, config) {
  const { appearance } = person.mesh;
  const material = appearance
    ? createCharacterMaterials(appearance)
    : new THREE.MeshStandardMaterial({ color: createColor(person.color), roughness: 0.6 });
  const bodyMesh = new THREE.SkinnedMesh(createBodyGeometry(person), material);
  // Quantized weights do not sum to exactly 1, and the resulting vertex error grows with the distance from the origin.
  bodyMesh.normalizeSkinWeights();
  // three.js computes the bounding sphere only once, so it is invalid after the root translates.
  Object.assign(bodyMesh, { name: `${person.name}_body`, castShadow: true, receiveShadow: true, frustumCulled: false });
  bodyMesh.bind(createSkeleton(person.restJoints, config), new THREE.Matrix4());
  const nodes = bodyMesh.skeleton.bones;
  return { root: Object.assign(new THREE.Group(), { name: person.name }).add(nodes[0], bodyMesh), nodes };
}

/** Return the model of a rigid object. The vertices of `mesh` are in the object's local frame. */
function createObjectModel({ name, mesh, color }) {
  const geometry = new THREE.BufferGeometry()
    .setIndex(Array.from(mesh.faces))
    .setAttribute("position", new THREE.BufferAttribute(mesh.vertices, 3));
  // Scanned meshes are not watertight and have inconsistent winding, so both sides of each face are rendered.
  const material = new THREE.MeshStandardMaterial({
    color: createColor(color),
    roughness: 0.8,
    side: THREE.DoubleSide,
    flatShading: true,
  });
  const root = Object.assign(new THREE.Mesh(geometry, material), { name, castShadow: true, renderOrder: RENDER_ORDER.object });
  return { root, nodes: [root] };
}

/**
 * Return a material that renders each point as a disc, moved `depthOffset` metres towards the camera.
 * A white outline distinguishes the red disc from an orange body.
 */
function createContactMaterial(color, depthOffset, options) {
  return new THREE.ShaderMaterial({
    uniforms: {
      color: { value: createColor(color) },
      pointSize: { value: CONTACT_POINT_SIZE_CSS_PIXELS * getPixelRatio() },
      depthOffset: { value: depthOffset },
    },
    depthWrite: false,
    stencilWrite: true,
    stencilRef: 1,
    ...options,
    vertexShader: `
      uniform float pointSize;
      uniform float depthOffset;
      void main() {
        vec3 viewPosition = (modelViewMatrix * vec4(position, 1.0)).xyz;
        gl_PointSize = pointSize;
        gl_Position = projectionMatrix * vec4(viewPosition - depthOffset * normalize(viewPosition), 1.0);
      }`,
    fragmentShader: `
      uniform vec3 color;
      void main() {
        float radius = 2.0 * length(gl_PointCoord - 0.5);
        gl_FragColor = vec4(radius < 0.7 ? color : vec3(1.0), 1.0 - smoothstep(0.85, 1.0, radius));
        #include <colorspace_fragment>
      }`,
  });
}

/**
 * Return the two render passes of the contact points in `geometry`. The first marks in the stencil buffer where no
 * object occludes a point. The second draws there, through the hand or limb that makes the contact.
 */
function createContactPasses(geometry, color) {
  const createPass = (renderOrder, ...materialArguments) =>
    Object.assign(new THREE.Points(geometry, createContactMaterial(color, ...materialArguments)), { frustumCulled: false, renderOrder });
  return [
    createPass(RENDER_ORDER.contactStencil, CONTACT_OBJECT_DEPTH, { colorWrite: false, stencilZPass: THREE.ReplaceStencilOp }),
    createPass(RENDER_ORDER.contact, CONTACT_BODY_DEPTH, { transparent: true, stencilFunc: THREE.EqualStencilFunc }),
  ];
}

/**
 * Set the transform of `node`, relative to its parent, by interpolating between two keyframes.
 * `weight` is 0 at entry `startIndex` of `startTrack` and 1 at entry `endIndex` of `endTrack`.
 */
function interpolateTransform(node, startTrack, startIndex, endTrack, endIndex, weight) {
  const startTranslation = readVector3(startTrack.translations, startIndex);
  const endTranslation = readVector3(endTrack.translations, endIndex);
  node.position.lerpVectors(startTranslation, endTranslation, weight);
  const startRotation = readQuaternion(startTrack.quaternions, startIndex);
  const endRotation = readQuaternion(endTrack.quaternions, endIndex);
  node.quaternion.slerpQuaternions(startRotation, endRotation, weight);
}

/** Interpolate the `nodes` of a model between two frames of its tracks, which are indexed by frame and then by node. */
function interpolateModel({ nodes, track: startTrack }, startFrame, { track: endTrack }, endFrame, weight) {
  nodes.forEach((node, index) =>
    interpolateTransform(node, startTrack, startFrame * nodes.length + index, endTrack, endFrame * nodes.length + index, weight),
  );
}

/** This group holds the people, objects, contact points and constraint markers of one pane. */
class MeshGroup extends THREE.Group {
  #bodyModels;
  #objectModels;
  #contactGeometry;
  #constraintMarkers;

  constructor({ people, objects = [], numContacts = 0, constraints }, config) {
    super();
    this.#bodyModels = people.map((person) => createBodyModel(person, config));
    this.#objectModels = objects.map(createObjectModel);
    const contactPositions = new THREE.BufferAttribute(new Float32Array(3 * numContacts), 3);
    this.#contactGeometry = new THREE.BufferGeometry().setAttribute("position", contactPositions);
    this.add(...[...this.#bodyModels, ...this.#objectModels].map(({ root }) => root));
    if (numContacts) this.add(...createContactPasses(this.#contactGeometry, config.palette.contact));
    if (constraints) this.add((this.#constraintMarkers = new ConstraintMarkers(constraints, config.palette)));
  }

  /** Return the `root` and the animated `nodes` of each person and object, with its `track` in the payload `pane`. */
  listAnimatedModels({ people, objects }) {
    return [
      ...this.#bodyModels.map((model, index) => ({ ...model, track: people[index] })),
      ...this.#objectModels.map((model, index) => ({ ...model, track: objects[index] })),
    ];
  }

  /** Return the current world position of joint `jointIndex` of person `personIndex`, in metres. */
  getJointPosition(personIndex, jointIndex) {
    return this.#bodyModels[personIndex].nodes[jointIndex].getWorldPosition(new THREE.Vector3());
  }

  /** Interpolate from `startFrame` of the payload `startPane` (`weight` 0) to `endFrame` of `endPane` (`weight` 1). */
  setPose(startPane, startFrame, endPane, endFrame, weight) {
    const endModels = this.listAnimatedModels(endPane);
    this.listAnimatedModels(startPane).forEach((model, index) => interpolateModel(model, startFrame, endModels[index], endFrame, weight));
    this.#updateContacts(startPane, startFrame, endPane, endFrame, weight);
    this.#constraintMarkers?.setFrame(startFrame, this);
  }

  /**
   * Write the world positions of the contacts that are active at `startFrame` to the point buffer.
   * A contact that is inactive at `endFrame` is not interpolated.
   */
  #updateContacts(startPane, startFrame, endPane, endFrame, weight) {
    const positions = this.#contactGeometry.getAttribute("position");
    let numActiveContacts = 0;
    for (let contactIndex = 0; contactIndex < positions.count; contactIndex++) {
      const startIndex = startFrame * positions.count + contactIndex;
      const endIndex = endFrame * positions.count + contactIndex;
      if (!startPane.contactMask[startIndex]) continue;
      readVector3(startPane.contactPositions, startIndex)
        .lerp(readVector3(endPane.contactPositions, endIndex), weight * endPane.contactMask[endIndex])
        .toArray(positions.array, 3 * numActiveContacts);
      numActiveContacts++;
    }
    positions.needsUpdate = true;
    this.#contactGeometry.setDrawRange(0, numActiveContacts);
  }

  /** Remove the group from the scene and release its GPU resources. */
  dispose() {
    this.removeFromParent();
    this.traverse(({ geometry, material, skeleton }) => {
      const materials = [material].flat();
      for (const resource of [geometry, skeleton, ...materials, ...materials.map((item) => item?.map)]) resource?.dispose();
    });
  }
}

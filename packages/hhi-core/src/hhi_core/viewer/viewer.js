// The scene and its renderer: the floor, the lights, and one camera for all panes.
// Lengths are in metres and the world frame is Y up. Playback is implemented in player.js and live.js.

const ORBIT_STEP = Math.PI / 18;
const ZOOM_STEP = 0.85;
const PAN_STEP_PIXELS = 24;

/** Return the material of a 0.5 m grid in the world frame, whose opacity falls to 0 at the edge of its plane. */
function createGridMaterial(color) {
  return new THREE.ShaderMaterial({
    uniforms: { color: { value: createColor(color) } },
    transparent: true,
    depthWrite: false,
    vertexShader: `
      varying vec2 localPosition;
      varying vec2 gridCoordinates;
      void main() {
        localPosition = position.xz;
        gridCoordinates = (modelMatrix * vec4(position, 1.0)).xz / 0.5;
        gl_Position = projectionMatrix * modelViewMatrix * vec4(position, 1.0);
      }`,
    fragmentShader: `
      uniform vec3 color;
      varying vec2 localPosition;
      varying vec2 gridCoordinates;
      void main() {
        vec2 pixelDistance = abs(fract(gridCoordinates - 0.5) - 0.5) / fwidth(gridCoordinates);
        float lineCoverage = 1.0 - min(min(pixelDistance.x, pixelDistance.y), 1.0);
        gl_FragColor = vec4(color, lineCoverage * (1.0 - smoothstep(0.2, 1.0, length(localPosition))));
        #include <colorspace_fragment>
      }`,
  });
}

/** Return a 2 m by 2 m plane at y = 0 that displays the grid and receives shadows. */
function createFloor(palette) {
  const geometry = new THREE.PlaneGeometry(2, 2).rotateX(-Math.PI / 2);
  const shadowColor = createColor(palette.foreground);
  const shadowMaterial = new THREE.ShadowMaterial({ color: shadowColor, opacity: 0.22, depthWrite: false });
  const shadowReceiver = new THREE.Mesh(geometry, shadowMaterial);
  shadowReceiver.receiveShadow = true;
  return new THREE.Mesh(geometry, createGridMaterial(palette.grid)).add(shadowReceiver);
}

/** Return a white directional light that casts shadows. */
function createDirectionalLight() {
  const light = new THREE.DirectionalLight(0xffffff, 2.1);
  light.castShadow = true;
  light.shadow.mapSize.set(2048, 2048);
  light.shadow.radius = 3;
  light.shadow.normalBias = 0.02;
  return light;
}

/** Append a pane with the heading `label` to the page, and return its element. */
function appendPaneElement(label) {
  const paneElement = getElement("panes").appendChild(document.createElement("div"));
  paneElement.textContent = label;
  return paneElement;
}

/** Return the legend entries of the payloads `panes`: the people's colors, and the markers that they use. */
function createLegendItems(panes, palette) {
  const createItem = (label, color, shapeClass = "") =>
    setColorVariable(createElement("li", { className: `swatch ${shapeClass}` }, label), color);
  const { people } = panes[0];
  const hasMarkers = (markerType) => panes.some(({ constraints }) => constraints?.[markerType].length);
  return [
    ...people.map(({ color, mesh }, index) => people.length > 1 && !mesh.appearance && createItem(`Person ${index + 1}`, color)),
    panes.some(({ numContacts }) => numContacts) && createItem("Contact with an object", palette.contact),
    hasMarkers("paths") && createItem("Path", palette.foreground, "is-line"),
    hasMarkers("targets") && createItem("Target", palette.foreground, "is-diamond"),
    hasMarkers("poses") && createItem("Key pose (stick figure)", palette.foreground, "is-line"),
    hasMarkers("links") && createItem("Contact constraint", palette.link, "is-line"),
  ].filter(Boolean);
}

/** This class renders one `MeshGroup` per pane, in adjacent viewports of one canvas. */
class Viewer {
  meshGroups = [];
  /** This optional function is called after each render, when the camera's matrices are current. */
  onRender;
  /** Rendering is skipped while this flag is false, so a paused page does not use the GPU. */
  #needsRender = true;
  /** This is the world position that the camera tracks. */
  #cameraTarget = new THREE.Vector3();
  /** These are the minimum half-width and half-height of the view at `#cameraTarget`, in metres. */
  #halfExtents = [1, 1];
  /** This is the world position that the controls orbit. It equals `#cameraTarget` plus the user's pan offset. */
  #orbitPivot = new THREE.Vector3();
  /** If this is not empty, the first pane is split into one viewport centered on each of these world positions. */
  #splitTargets = [];

  constructor(canvas, context, config) {
    this.config = config;
    this.renderer = new THREE.WebGLRenderer({ canvas, context });
    this.renderer.shadowMap.enabled = true;
    this.renderer.setScissorTest(true);
    this.camera = new THREE.PerspectiveCamera();
    // Each pane has its own controls for the shared camera, so that zoom-to-cursor uses that pane's coordinates.
    this.orbitControls = config.paneLabels.map((label) => this.#createOrbitControls(appendPaneElement(label)));

    this.directionalLight = createDirectionalLight();
    this.floor = createFloor(config.palette);
    const hemisphereLight = new THREE.HemisphereLight(0xffffff, 0x8a8580, 1.6);
    this.scene = new THREE.Scene();
    this.scene.background = createColor(config.palette.background);
    this.scene.add(this.floor, this.directionalLight, this.directionalLight.target, hemisphereLight);

    this.#bindCameraControls();
    canvas.addEventListener("webglcontextrestored", () => (this.#needsRender = true));
    new ResizeObserver(() => this.#handleResize(canvas)).observe(canvas);
  }

  /** Register the handlers of the camera's keyboard shortcuts, the reset button and a double click. */
  #bindCameraControls() {
    const [controls] = this.orbitControls;
    const keyHandlers = {
      "+": () => controls.dollyIn(ZOOM_STEP),
      "=": () => controls.dollyIn(ZOOM_STEP),
      "-": () => controls.dollyOut(ZOOM_STEP),
      r: () => this.resetView(),
      "?": () => getElement("help").togglePopover(),
    };
    for (const [letter, arrow, x, y] of [["a", "Left", 1, 0], ["d", "Right", -1, 0], ["w", "Up", 0, 1], ["s", "Down", 0, -1]]) {
      keyHandlers[letter] = keyHandlers[`Shift+Arrow${arrow}`] = () =>
        x ? controls.rotateLeft(x * ORBIT_STEP) : controls.rotateUp(y * ORBIT_STEP);
      keyHandlers[`Shift+${letter}`] = () => controls.pan(x * PAN_STEP_PIXELS, y * PAN_STEP_PIXELS);
    }
    bindKeys(keyHandlers);
    document.addEventListener("keydown", ({ key, target }) => {
      if (key === "Escape" && target.matches("input, select")) getElement("panes").focus({ preventScroll: true });
    });
    getElement("panes").ondblclick = getElement("reset-view-button").onclick = () => this.resetView();
  }

  /** Return controls that orbit, zoom and pan the camera in response to pointer events on `paneElement`. */
  #createOrbitControls(paneElement) {
    const controls = new THREE.OrbitControls(this.camera, paneElement);
    controls.addEventListener("change", () => (this.#needsRender = true));
    return Object.assign(controls, { target: this.#orbitPivot, zoomToCursor: true, maxPolarAngle: Math.PI / 2 });
  }

  /** Update the drawing buffer size from the CSS size of `canvas`. */
  #handleResize(canvas) {
    this.renderer.setDrawingBufferSize(canvas.clientWidth, canvas.clientHeight, getPixelRatio());
    // Resizing clears the canvas, so it would flicker if rendering waited for the next animation frame.
    this.#needsRender = true;
    if (this.cameraOffset) this.renderPanes();
  }

  /**
   * Replace the meshes with those of the payloads `panes`, and reset the view.
   * `cameraOffset` is the camera's position relative to its target, in metres.
   * `lightDirection` points from the target to the light. Both are in the world frame.
   */
  loadScene({ panes, cameraOffset, lightDirection }) {
    for (const meshGroup of this.meshGroups) meshGroup.dispose();
    this.meshGroups = panes.map((pane) => new MeshGroup(pane, this.config));
    this.scene.add(...this.meshGroups);
    this.lightDirection = readVector3(lightDirection, 0);
    getElement("legend").replaceChildren(...createLegendItems(panes, this.config.palette));
    this.setCameraOffset(readVector3(cameraOffset, 0));
  }

  /** Set the camera's default position relative to its target, in metres, and reset the view. */
  setCameraOffset(cameraOffset) {
    this.cameraOffset = cameraOffset;
    this.#setSceneScale(cameraOffset.length());
    this.resetView();
  }

  /** Scale the clipping planes, zoom limits, floor and shadow frustum to `cameraDistance`, in metres. */
  #setSceneScale(cameraDistance) {
    Object.assign(this.camera, { near: cameraDistance / 100, far: cameraDistance * 10 });
    for (const controls of this.orbitControls) {
      Object.assign(controls, { minDistance: cameraDistance / 20, maxDistance: cameraDistance * 5 });
    }
    this.floor.scale.setScalar(cameraDistance);
    const shadowHalfExtent = cameraDistance / 3;
    Object.assign(this.directionalLight.shadow.camera, {
      left: -shadowHalfExtent,
      right: shadowHalfExtent,
      bottom: -shadowHalfExtent,
      top: shadowHalfExtent,
      near: -cameraDistance,
      far: cameraDistance,
    }).updateProjectionMatrix();
  }

  /** Interpolate every pane from `startFrame` of `startClip` (`weight` 0) to `endFrame` of `endClip` (`weight` 1). */
  setPose(startClip, startFrame, endClip, endFrame, weight) {
    this.meshGroups.forEach((meshGroup, paneIndex) =>
      meshGroup.setPose(startClip.panes[paneIndex], startFrame, endClip.panes[paneIndex], endFrame, weight),
    );
    this.#needsRender = true;
  }

  /** Return the current world position of joint `jointIndex` of person `personIndex` in each pane, in metres. */
  getJointPositions(personIndex, jointIndex) {
    return this.meshGroups.map((meshGroup) => meshGroup.getJointPosition(personIndex, jointIndex));
  }

  /**
   * Track the world position `target`, preserving the user's orbit, zoom and pan. `halfExtents` holds the minimum
   * half-width and half-height of the view at `target`, in metres. Each of `splitTargets` gets its own viewport.
   */
  setCameraTarget(target, halfExtents, splitTargets = []) {
    this.#moveCameraRig(target);
    this.#halfExtents = halfExtents;
    this.#splitTargets = splitTargets;
    this.#needsRender = true;
  }

  /** Translate the camera, floor and light from `#cameraTarget` to the world position `target`. */
  #moveCameraRig(target) {
    const displacement = target.clone().sub(this.#cameraTarget);
    this.camera.position.add(displacement);
    this.#orbitPivot.add(displacement);
    this.floor.position.set(target.x, 0, target.z);
    this.directionalLight.target.position.copy(target);
    this.directionalLight.position.copy(target).add(this.lightDirection);
    this.#cameraTarget = target;
  }

  /** Set `aspect` and the vertical field of view, so that `#halfExtents` is visible at the default camera distance. */
  #updateProjection(aspect) {
    const [halfWidth, halfHeight] = this.#halfExtents;
    const tanHalfFov = Math.max(halfHeight, halfWidth / aspect) / this.cameraOffset.length();
    Object.assign(this.camera, { aspect, fov: (360 / Math.PI) * Math.atan(tanHalfFov) }).updateProjectionMatrix();
  }

  /** Render each viewport, unless nothing has changed since the previous call. */
  renderPanes() {
    if (!this.#needsRender) return;
    const { clientWidth, clientHeight } = this.renderer.domElement;
    const sharedTarget = this.#cameraTarget;
    const numViewports = this.#splitTargets.length || this.meshGroups.length;
    this.#updateProjection(clientWidth / numViewports / clientHeight);
    for (let index = 0; index < numViewports; index++) {
      const visibleGroup = this.meshGroups[index] ?? this.meshGroups[0];
      for (const meshGroup of this.meshGroups) meshGroup.visible = meshGroup === visibleGroup;
      const left = Math.round((index * clientWidth) / numViewports);
      const right = Math.round(((index + 1) * clientWidth) / numViewports);
      this.renderer.setViewport(left, 0, right - left, clientHeight);
      this.renderer.setScissor(left, 0, right - left, clientHeight);
      this.#moveCameraRig(this.#splitTargets[index] ?? sharedTarget);
      this.renderer.render(this.scene, this.camera);
    }
    this.#moveCameraRig(sharedTarget);
    this.#needsRender = false;
    this.onRender?.();
  }

  /** On every animation frame, call `onFrame` with the seconds since the previous one (initially 0), then render. */
  startRenderLoop(onFrame) {
    let previousTimestampMs;
    this.renderer.setAnimationLoop((timestampMs) => {
      onFrame((timestampMs - (previousTimestampMs ?? timestampMs)) / 1000);
      previousTimestampMs = timestampMs;
      this.renderPanes();
    });
  }

  /** Discard the user's orbit, zoom and pan. */
  resetView() {
    this.#orbitPivot.copy(this.#cameraTarget);
    this.camera.position.copy(this.#cameraTarget).add(this.cameraOffset);
    this.orbitControls[0].update();
  }
}

/** Create the page's `Viewer` and await `startPlayback(viewer)`. Show the controls on success, or the error message. */
async function startViewer(startPlayback) {
  const statusMessage = getElement("status-message");
  try {
    const canvas = document.querySelector("canvas");
    const context = canvas.getContext("webgl2", { antialias: true, stencil: true });
    if (!context) throw new Error("WebGL 2 is unavailable; enable hardware acceleration or use another browser");
    await startPlayback(new Viewer(canvas, context, readEmbeddedJson("viewer-config")));
    statusMessage.textContent = "";
    for (const element of document.querySelectorAll("#view-bar, footer")) element.hidden = false;
  } catch (error) {
    statusMessage.textContent = `Cannot render the motion: ${error.message}. A .png export needs no browser.`;
  }
}

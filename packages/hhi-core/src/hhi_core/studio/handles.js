// The path points and hand targets of the draft: their markers in the view, their list, and their constraints.
// A handle is `{person, joint, seconds, position}`. A pelvis handle is a path point on the floor.

const HANDLE_LABELS = { pelvis: "Path", left_wrist: "L hand", right_wrist: "R hand" };
const MAX_HANDLE_DISTANCE = 100;

const isPathPoint = (handle) => handle.joint === "pelvis";
const roundToHundredths = (number) => Math.round(100 * number) / 100;

/** Return the handles of each person and joint, as arrays in order of time. */
function groupHandles(handles) {
  const sortedHandles = handles.toSorted((first, second) => first.seconds - second.seconds);
  return [...Map.groupBy(sortedHandles, ({ person, joint }) => `${person} ${joint}`).values()];
}

/** Return the `root_path` and `joint_target` constraints of `handles`, for a clip of `totalSeconds` at `fps`. */
function handlesToConstraints(handles, totalSeconds, fps) {
  if (handles.some(({ seconds }) => seconds > totalSeconds + 0.01)) {
    throw new Error(`a point is after the clip's end at ${totalSeconds} s; change its time, or lengthen the clip`);
  }
  return groupHandles(handles).map((group) => {
    const [{ person, joint }] = group;
    const frames = group.map(({ seconds }) => Math.min(Math.round(seconds * fps), Math.round(totalSeconds * fps) - 1));
    if (!isPathPoint(group[0])) return { type: "joint_target", person, joint, frames, positions: group.map(({ position }) => position) };
    return { type: "root_path", person, frames, positions: group.map(({ position: [x, , z] }) => [x, z]) };
  });
}

/** Invert `handlesToConstraints`. */
function constraintsToHandles(constraints, fps) {
  return constraints.flatMap(({ person, joint, frames, positions }) =>
    positions.map((position, index) => ({
      person,
      joint: joint ?? "pelvis",
      seconds: roundToHundredths(frames[index] / fps),
      position: joint ? [...position] : [position[0], 0, position[1]],
    })),
  );
}

/** Call `onMove` with each pointer event while `element` is dragged, and `onEnd` when it is released. */
function bindDrag(element, onMove, onEnd) {
  element.onpointerdown = ({ pointerId }) => element.setPointerCapture(pointerId);
  element.onpointermove = (event) => element.hasPointerCapture(event.pointerId) && onMove(event);
  element.onlostpointercapture = onEnd;
}

/** This class displays an array of handles, and edits it in place. */
class HandleEditor {
  #layer = getElement("handle-layer");
  #viewer;
  #controls;
  #personColors;
  #onChange;
  /** This maps each displayed handle to its marker element. */
  #markers = new Map();

  /** `onChange` is called after the user has edited a handle, with the handle if it is to be removed. */
  constructor(viewer, controls, personColors, onChange) {
    this.#viewer = viewer;
    this.#controls = controls;
    this.#personColors = personColors;
    this.#onChange = onChange;
    document.querySelector("main").append(this.#layer);
    viewer.onRender = () => this.updateMarkers();
  }

  /** Return new handles for `joint` of `person` at its displayed position. A new path gets both of its endpoints. */
  createHandles(handles, person, joint, totalSeconds) {
    const usedTimes = handles.filter((other) => other.person === person && other.joint === joint).map(({ seconds }) => seconds);
    let times = [Math.min(this.#controls.seconds, totalSeconds)];
    if (joint === "pelvis" && !usedTimes.length) times = [0, totalSeconds];
    else if (usedTimes.some((seconds) => Math.abs(seconds - times[0]) < 0.2)) {
      // The playhead is at an existing handle, so the new one bisects the longest interval.
      const bounds = [0, ...usedTimes, totalSeconds].sort((first, second) => first - second);
      const intervals = bounds.slice(1).map((end, index) => end - bounds[index]);
      const index = intervals.indexOf(Math.max(...intervals));
      times = [bounds[index] + intervals[index] / 2];
    }
    const newHandles = times.map((seconds) => {
      this.#controls.pauseAtFrame(Math.round(seconds * this.#controls.clip.fps));
      const [position] = this.#viewer.getJointPositions(person, this.#viewer.config.jointNames.indexOf(joint));
      if (joint === "pelvis") position.y = 0;
      return { person, joint, seconds: roundToHundredths(seconds), position: position.toArray().map(roundToHundredths) };
    });
    // The endpoints of a person who stays in one position would hide each other.
    const [start, end] = newHandles.map(({ position }) => position);
    if (end && Math.hypot(end[0] - start[0], end[2] - start[2]) < 0.5) end[0] = roundToHundredths(start[0] + 0.6);
    return newHandles;
  }

  /** Rebuild the markers and the list from `handles`. */
  showHandles(handles) {
    const sortedHandles = groupHandles(handles).flat();
    this.#markers = new Map(sortedHandles.map((handle) => [handle, this.#createMarker(handle)]));
    this.#layer.lastChild.replaceChildren(...this.#markers.values());
    getElement("handle-heading").hidden = !handles.length;
    getElement("handle-list").replaceChildren(...sortedHandles.map((handle) => this.#createRow(handle)));
    this.#controls.overviewPoints = sortedHandles.map(({ position }) => arrayToVector3(position));
    this.updateMarkers();
  }

  /** Return the draggable marker of `handle`. */
  #createMarker(handle) {
    const marker = createElement("div", { className: isPathPoint(handle) ? "handle" : "handle is-hand" });
    bindDrag(marker, (event) => this.#moveHandle(handle, event), () => this.#onChange());
    return setColorVariable(marker, this.#personColors[handle.person]);
  }

  /** Return the list row of `handle`, with an input for its time and for each coordinate. */
  #createRow(handle) {
    const label = HANDLE_LABELS[handle.joint];
    const createInput = (name, target, key, limits) => {
      const ariaLabel = `Person ${handle.person + 1} ${label}, ${name}`;
      const input = createElement("input", { type: "number", step: "any", required: true, value: target[key], title: name, ariaLabel, ...limits });
      input.oninput = () => {
        if (input.validity.valid) target[key] = input.valueAsNumber;
        this.#onChange(null, { keepsInputs: true });
      };
      return input;
    };
    const coordinateInputs = ["x", "y", "z"].map((axis, index) =>
      createInput(`${axis} in metres`, handle.position, index, { disabled: axis === "y" && isPathPoint(handle) }),
    );
    const removeButton = createElement("button", { type: "button", ariaLabel: "Remove", onclick: () => this.#onChange(handle) }, "\u00d7");
    const name = setColorVariable(createElement("span", { className: "swatch grow" }, label), this.#personColors[handle.person]);
    const timeInput = createInput("seconds", handle, "seconds", { min: 0 });
    return createElement("div", { className: "row" }, name, timeInput, ...coordinateInputs, removeButton);
  }

  /** Move `handle` under the pointer: horizontally for a path point or with Shift, and otherwise facing the camera. */
  #moveHandle(handle, { clientX, clientY, shiftKey }) {
    this.#controls.pauseAtFrame(Math.floor(this.#controls.frame));
    const { camera } = this.#viewer;
    const { left, top, width, height } = this.#layer.getBoundingClientRect();
    const screenPoint = new THREE.Vector3((2 * (clientX - left)) / width - 1, 1 - (2 * (clientY - top)) / height, 0.5);
    const ray = screenPoint.clampScalar(-1, 1).unproject(camera).sub(camera.position).normalize();
    const normal = isPathPoint(handle) || shiftKey ? camera.up : camera.getWorldDirection(new THREE.Vector3()).setY(0);
    const distance = arrayToVector3(handle.position).sub(camera.position).dot(normal) / ray.dot(normal);
    // A ray at or above the horizon does not reach the floor.
    if (!(distance > 0 && distance < MAX_HANDLE_DISTANCE)) return;
    const position = camera.position.clone().addScaledVector(ray, distance);
    handle.position = position.setY(Math.max(position.y, 0)).toArray().map(roundToHundredths);
    this.updateMarkers();
  }

  /** Return the pixel position of the world `position` in the view. */
  #projectToPixels(position) {
    const { x, y } = arrayToVector3(position).project(this.#viewer.camera);
    return [((1 + x) * this.#layer.clientWidth) / 2, ((1 - y) * this.#layer.clientHeight) / 2];
  }

  /** Move the markers to the projections of their handles, and draw the paths and each hand's line to the floor. */
  updateMarkers() {
    if (!this.#controls.clip) return;
    for (const [handle, marker] of this.#markers) {
      const [left, top] = this.#projectToPixels(handle.position);
      Object.assign(marker.style, { left: `${left}px`, top: `${top}px` });
      marker.textContent = isPathPoint(handle) ? handle.seconds.toFixed(1) : HANDLE_LABELS[handle.joint][0];
      marker.title = `Person ${handle.person + 1}, ${HANDLE_LABELS[handle.joint]} at ${handle.seconds} s`;
    }
    const svg = this.#layer.firstChild;
    const lines = groupHandles([...this.#markers.keys()]).flatMap((group) => {
      const positions = group.map(({ position }) => position);
      const polylines = isPathPoint(group[0]) ? [positions] : positions.map((position) => [position, position.with(1, 0)]);
      return polylines.map((points) => {
        const line = document.createElementNS(svg.namespaceURI, "polyline");
        line.setAttribute("points", points.map((point) => this.#projectToPixels(point)).join(" "));
        return setColorVariable(line, this.#personColors[group[0].person]);
      });
    });
    svg.replaceChildren(...lines);
  }
}

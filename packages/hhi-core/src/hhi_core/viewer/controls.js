// The playback controls of a finite clip, and the button that copies its command.

/** Return the options of the camera target selector. Each value is a `cameraTarget` of `showFrame`, as JSON. */
function createCameraTargetOptions({ panes }, jointNames) {
  const numPeople = Math.min(...panes.map(({ people }) => people.length));
  const createHandOptions = (_, personIndex) =>
    ["left", "right"].map((side) => {
      const label = numPeople > 1 ? `Person ${personIndex + 1}, ${side} hand` : `The ${side} hand`;
      return new Option(label, JSON.stringify([personIndex, jointNames.indexOf(`${side}_middle1`)]));
    });
  const handOptions = Array.from({ length: numPeople }, createHandOptions).flat();
  return [new Option("Whole scene", "null"), new Option("Overview", JSON.stringify(OVERVIEW)), ...handOptions];
}

/** Replace everything after the first 120 code points of `caption` with an ellipsis. */
function truncateCaption(caption) {
  return caption.replace(/(?<=^.{120}).+/su, "\u2026");
}

/** Return the time of `frameIndex` and the time of the last frame of `clip`, in seconds, as "1.00 / 2.90 s". */
function formatPlaybackTime(clip, frameIndex) {
  const currentTime = (frameIndex / clip.fps).toFixed(2);
  const endTime = ((clip.numFrames - 1) / clip.fps).toFixed(2);
  // Padding with digit-width spaces (U+2007) keeps the widths of the label and the frame slider constant.
  return `${currentTime.padStart(endTime.length, "\u2007")} / ${endTime} s`;
}

/** This class plays one clip in a loop, and handles the play button, the frame slider and the camera selector. */
class PlaybackControls {
  clip;
  /** This is the playback position in `clip`, as a fractional frame index. */
  frame = 0;
  isPlaying = false;
  /** These are world positions that the overview camera keeps in view, in addition to the clip. */
  overviewPoints = [];
  #frameSlider = getElement("frame-slider");
  #cameraTargetSelect = getElement("camera-target-select");
  #viewer;

  constructor(viewer) {
    this.#viewer = viewer;
    getElement("play-button").onclick = () => this.setPlaying(!this.isPlaying);
    this.#cameraTargetSelect.onchange = () => this.#resetCamera();
    this.#frameSlider.oninput = () => this.pauseAtFrame(this.#frameSlider.valueAsNumber);
    const stepFrames = (step) => this.pauseAtFrame((Math.floor(this.frame) + step + this.clip.numFrames) % this.clip.numFrames);
    bindKeys({
      Space: () => this.setPlaying(!this.isPlaying),
      ArrowLeft: () => stepFrames(-1),
      ArrowRight: () => stepFrames(1),
    });
  }

  /** This is the playback position in seconds. */
  get seconds() {
    return this.clip ? this.frame / this.clip.fps : 0;
  }

  /** Show `clip` at `seconds`, by default the current position, or at its last frame if it is shorter. */
  loadClip(clip, seconds = this.seconds) {
    this.clip = clip;
    this.#viewer.loadScene(clip);
    const selectElement = this.#cameraTargetSelect;
    const previousIndex = selectElement.selectedIndex;
    selectElement.replaceChildren(...createCameraTargetOptions(clip, this.#viewer.config.jointNames));
    selectElement.selectedIndex = previousIndex in selectElement.options ? previousIndex : 0;
    this.#frameSlider.max = clip.numFrames - 1;
    this.frame = Math.min(Math.round(seconds * clip.fps), clip.numFrames - 1);
    this.#resetCamera();
  }

  /** Select the overview camera, and fit it to the clip and `overviewPoints`. */
  showOverview() {
    this.#cameraTargetSelect.value = JSON.stringify(OVERVIEW);
    this.#resetCamera();
  }

  /** Move the camera to the default pose of the selected camera target. */
  #resetCamera() {
    if (JSON.parse(this.#cameraTargetSelect.value) === OVERVIEW) fitOverview(this.#viewer, this.clip, this.overviewPoints);
    else this.#viewer.setCameraOffset(readVector3(this.clip.cameraOffset, 0));
    this.#seekToFrame(this.frame);
  }

  /** Advance playback by `deltaSeconds`, unless it is paused. */
  advanceTime(deltaSeconds) {
    if (this.isPlaying) this.#seekToFrame((this.frame + deltaSeconds * this.clip.fps) % this.clip.numFrames);
  }

  /** Resume or pause playback, and update the label of the play button. */
  setPlaying(isPlaying) {
    this.isPlaying = isPlaying;
    setText("play-button", isPlaying ? "Pause" : "Play");
    if (!isPlaying && this.clip) this.#seekToFrame(Math.floor(this.frame));
  }

  /** Pause playback at `frameIndex`, or at the last frame if the clip is shorter. */
  pauseAtFrame(frameIndex) {
    this.frame = Math.min(frameIndex, this.clip.numFrames - 1);
    this.setPlaying(false);
  }

  /** Show the fractional index `frame` of the clip, and update the frame slider and the time label. */
  #seekToFrame(frame) {
    this.frame = frame;
    showFrame(this.#viewer, this.clip, frame, JSON.parse(this.#cameraTargetSelect.value));
    this.#frameSlider.value = Math.floor(frame);
    setText("time-label", formatPlaybackTime(this.clip, Math.floor(frame)));
  }
}

/** Make the copy button write the displayed command to the clipboard. */
function bindCopyButton() {
  getElement("copy-button").onclick = async () => {
    // The text is also selected, because a page that is served over plain HTTP has no clipboard access.
    getSelection().selectAllChildren(getElement("command"));
    await navigator.clipboard?.writeText(getElement("command").textContent).then(() => setText("copy-button", "Copied"));
    setTimeout(() => setText("copy-button", "Copy"), 1500);
  };
}

// The offline page: the clip selection, the clip's command and download, and the position in the URL fragment.

const POSITION_SAVE_INTERVAL_MS = 500;

/** Return the clip index, time in seconds and playback state of the URL fragment. An invalid number becomes 0. */
function parseUrlPosition() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const readNumber = (name) => (Number.isFinite(+parameters.get(name)) ? Math.max(+parameters.get(name), 0) : 0);
  return { clipIndex: Math.floor(readNumber("clip")), seconds: readNumber("t"), isPlaying: !parameters.has("paused") };
}

/** This class selects among the clips that are embedded in the page. */
class ClipPlayer {
  #clipSelect = getElement("clip-select");
  #viewer;
  #controls;
  #playlist;
  /** This is the index of the displayed clip. It lags the selector during decoding. */
  #clipIndex;

  constructor(viewer, playlist) {
    this.#viewer = viewer;
    this.#controls = new PlaybackControls(viewer);
    this.#playlist = playlist;
  }

  /** Populate the clip selector, and play from the position in the URL fragment. */
  async startPlayback() {
    const options = this.#playlist.map(({ caption }, index) => new Option(`${index}. ${truncateCaption(caption)}`, index));
    this.#clipSelect.append(...options);
    document.querySelector("nav").hidden = this.#playlist.length === 1;
    getElement("clip-details").hidden = this.#viewer.config.paneLabels.length > 1;
    await this.#restorePosition();
    if (this.#controls.clip.panes[0].constraints?.paths.length) this.#controls.showOverview();
    this.#bindControls();
    this.#viewer.startRenderLoop((deltaSeconds) => this.#controls.advanceTime(deltaSeconds));
  }

  /** Show the clip and the time in the URL fragment. */
  async #restorePosition() {
    const { clipIndex, seconds, isPlaying } = parseUrlPosition();
    await this.#selectClip(clipIndex, seconds);
    this.#controls.setPlaying(isPlaying);
  }

  /** Write the clip and the time to the URL fragment, so that a reload or a shared link restores them. */
  #savePosition() {
    if (this.#clipIndex !== this.#clipSelect.selectedIndex) return;
    const { seconds, isPlaying } = this.#controls;
    const fragment = `#clip=${this.#clipIndex}&t=${seconds.toFixed(4)}${isPlaying ? "" : "&paused"}`;
    if (location.hash !== fragment) history.replaceState(null, "", fragment);
  }

  /** Decode the clip at `requestedIndex` modulo the number of clips, and show it at `seconds` or the current time. */
  async #selectClip(requestedIndex, seconds) {
    const clipIndex = (requestedIndex + this.#playlist.length) % this.#playlist.length;
    this.#clipSelect.selectedIndex = clipIndex;
    const clip = await unpackPayload(readEmbeddedJson(`clip-${clipIndex}`));
    // The selection can change during the asynchronous decoding.
    if (clipIndex !== this.#clipSelect.selectedIndex) return;
    this.#clipIndex = clipIndex;
    this.#controls.loadClip(clip, seconds);
    this.#showClipMetadata(this.#playlist[clipIndex]);
    if (seconds === undefined) this.#savePosition();
  }

  /** Display the texts of a playlist entry, and set the document title. */
  #showClipMetadata({ caption, note, attribution, recipe }) {
    setText("caption", caption);
    setText("note", note);
    setText("attribution", attribution);
    document.title = caption || "Motion";
    setText("command", recipe?.command ?? "");
    setText("seed-label", recipe?.label ?? "");
    for (const elementId of ["command", "copy-button"]) getElement(elementId).hidden = !recipe;
  }

  /** Download the displayed clip as a GLB file. */
  async #downloadClip() {
    const { fileStem, gltfMetadata } = this.#playlist[this.#clipIndex];
    downloadBlob(await exportGlb(this.#controls.clip, this.#viewer.config, gltfMetadata), `${fileStem}.glb`);
  }

  /** Register the event handlers of the clip selection, the download and the URL fragment. */
  #bindControls() {
    this.#clipSelect.onchange = () => this.#selectClip(this.#clipSelect.selectedIndex);
    getElement("previous-button").onclick = () => this.#selectClip(this.#clipSelect.selectedIndex - 1);
    getElement("next-button").onclick = () => this.#selectClip(this.#clipSelect.selectedIndex + 1);
    getElement("download-button").onclick = () => this.#downloadClip();
    bindCopyButton();
    window.onhashchange = () => this.#restorePosition();
    // Browsers limit the rate of history updates, so the position is not saved on every frame or key repeat.
    for (const eventType of ["click", "change", "keyup"]) document.addEventListener(eventType, () => this.#savePosition());
    setInterval(() => this.#controls.isPlaying && this.#savePosition(), POSITION_SAVE_INTERVAL_MS);
  }
}

await startViewer((viewer) => new ClipPlayer(viewer, readEmbeddedJson("playlist")).startPlayback());

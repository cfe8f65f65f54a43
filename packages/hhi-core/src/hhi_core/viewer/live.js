// The live view: it long-polls the server for motion blocks and plays them. The server holds the state of the controls.

const MAX_QUEUED_BLOCKS = 3;
const STREAM_STOPPED_MESSAGE = "The stream has stopped. This page reconnects when it starts again.";
/** The view splits when the people are farther apart than the first distance, and merges below the second, in metres. */
const SPLIT_DISTANCE = 7;
const MERGE_DISTANCE = 5;
const MAX_CAMERA_LAG = 0.6;

/** This class sends the user's changes to the server, and displays the server's state. */
class StreamControls {
  /** This is the last state that the server reported. */
  state = {};
  #poller = new StatePoller((state) => this.#showState(state));
  #pendingRequest = Promise.resolve();
  #pendingRequestCount = 0;
  /** This message concerns only this tab, and replaces the server's until the next request. */
  #localMessage = "";

  /** Register the event handlers, and start polling. */
  async startPolling() {
    const promptInput = getElement("prompt-input");
    const togglePause = () => this.#enqueueRequest("control", { is_paused: !this.state.isPaused });
    getElement("play-button").onclick = togglePause;
    bindKeys({ Space: togglePause });
    getElement("record-button").onclick = () => this.#enqueueRequest("control", { is_recording: !this.state.isRecording });
    getElement("mode-select").onchange = ({ target }) => this.#enqueueRequest("steer", { mode: target.value });
    getElement("download-button").onclick = () => this.#downloadTake();
    document.querySelector("form").onsubmit = async (event) => {
      event.preventDefault();
      const prompt = promptInput.value;
      // A prompt that was rejected or not delivered stays in the input, to be edited or sent again.
      if ((await this.#enqueueRequest("steer", { prompt })) && promptInput.value === prompt) promptInput.value = "";
    };
    await this.#poller.refreshState();
    this.#poller.pollState();
  }

  /** Populate the selectors and the prompt suggestions from `session`. */
  showSessionOptions({ modes, examplePrompts, formats }) {
    getElement("example-prompts").replaceChildren(...examplePrompts.map((prompt) => new Option(prompt)));
    getElement("format-select").replaceChildren(...formats.map((name) => new Option(name.toUpperCase(), name)));
    const modeOptions = Object.entries(modes).map(([mode, title]) => Object.assign(new Option(mode), { title }));
    getElement("mode-select").replaceChildren(...modeOptions);
    this.#showState(this.state);
  }

  /** Post `update` to `path` after all earlier requests, and resolve to whether the server accepted it. */
  #enqueueRequest(path, update) {
    this.#pendingRequestCount++;
    return (this.#pendingRequest = this.#pendingRequest.then(async () => {
      this.#localMessage = "";
      const isAccepted = await sendRequest(path, update).then(Boolean, () => false);
      this.#pendingRequestCount--;
      await this.#poller.refreshState();
      return isAccepted;
    }));
  }

  /** Download the take in the selected format. */
  async #downloadTake() {
    const button = getElement("download-button");
    button.disabled = true;
    this.#localMessage = "Exporting the take\u2026";
    const request = requestDownload("take", { format: getElement("format-select").value });
    this.#localMessage = await request.then(() => "", ({ message }) => message);
    button.disabled = false;
  }

  /** Update the controls from `state`, which is null if the server is unreachable. */
  #showState(state) {
    if (!state) return setText("stream-status", STREAM_STOPPED_MESSAGE);
    this.state = state;
    const modeSelect = getElement("mode-select");
    // A state that predates a pending request would revert the user's selection.
    if (!this.#pendingRequestCount && modeSelect.value !== state.mode) modeSelect.value = state.mode;
    setText("mode-description", modeSelect.selectedOptions[0]?.title ?? "");
    setText("play-button", state.isPaused ? "Play" : "Pause");
    setText("record-button", state.isRecording ? "Stop" : "Record");
    getElement("record-button").ariaPressed = state.isRecording;
    setText("take-label", state.takeDescription);
    setText("stream-status", this.#localMessage || state.message);
  }
}

/** This class queues the motion blocks that the server generates, and plays them in real time. */
class StreamPlayer {
  #viewer;
  /** The first block of this queue is the one that is playing. */
  #blockQueue = [];
  /** This is the sequence number of the next block to request. The value 0 requests the most recent block. */
  #nextSequenceNumber = 0;
  /** This is the playback position in the first queued block, as a fractional frame index. */
  #frame = 0;
  #controls = new StreamControls();
  /** This identifies the server process. A restarted server has new sequence numbers, and may have other meshes. */
  #sessionId;
  #loadArray;
  #smoothedRoots;
  #isSplit = false;

  constructor(viewer) {
    this.#viewer = viewer;
  }

  /** Wait for the first block, and start rendering and polling. */
  async startPlayback() {
    await this.#controls.startPolling();
    while (!this.#blockQueue.length) await this.#fetchNextBlock();
    this.#viewer.startRenderLoop((deltaSeconds) => this.#controls.state.isPaused || this.#updatePlayback(deltaSeconds));
    this.#pollBlocks();
  }

  /** Fetch blocks while the stream is not paused, and retry after a failed request. */
  async #pollBlocks() {
    while (true) {
      const { sessionId, isPaused } = this.#controls.state;
      if (sessionId !== this.#sessionId) this.#nextSequenceNumber = 0;
      if (isPaused && sessionId === this.#sessionId) await sleep(POLL_INTERVAL_MS / 4);
      else await this.#fetchNextBlock().catch(() => this.#prepareRetry());
    }
  }

  /** Wait before the next request, and make it ask for the newest block, because the server may have restarted. */
  async #prepareRetry() {
    this.#nextSequenceNumber = 0;
    await sleep(POLL_INTERVAL_MS);
  }

  /** Request one block and append it to the queue. The server responds with null if the request times out. */
  async #fetchNextBlock() {
    const packedBlock = await requestJson(`blocks/${this.#nextSequenceNumber}`);
    const isRepeated = packedBlock?.sessionId === this.#sessionId && packedBlock?.sequenceNumber === this.#blockQueue.at(-1)?.sequenceNumber;
    this.#nextSequenceNumber = packedBlock ? packedBlock.sequenceNumber + 1 : 0;
    if (!packedBlock || isRepeated) return;
    if (packedBlock.sessionId !== this.#sessionId) return this.#loadSession(packedBlock);
    this.#blockQueue.push(await unpackPayload(packedBlock, this.#loadArray));
    // A background tab receives no animation frames, so the oldest blocks are dropped to bound the latency.
    if (this.#blockQueue.length > MAX_QUEUED_BLOCKS) this.#blockQueue.splice(0, this.#blockQueue.length - 2);
  }

  /** Load the meshes and options of the server that sent `packedBlock`, and restart playback at that block. */
  async #loadSession(packedBlock) {
    const session = await requestJson("session");
    this.#loadArray = createArrayLoader((arrayId) => session.arrays[arrayId]);
    const block = await unpackPayload(packedBlock, this.#loadArray);
    this.#viewer.loadScene({ panes: block.panes, cameraOffset: [4.5, 2.2, 5], lightDirection: [0.1, 0.8, 0.6] });
    this.#controls.showSessionOptions(session);
    this.#sessionId = block.sessionId;
    this.#blockQueue = [block];
    this.#frame = 0;
    this.#smoothedRoots = null;
    this.#updatePlayback(0);
  }

  /** Advance playback by `deltaSeconds`, then update the poses, the camera and the displayed text. */
  #updatePlayback(deltaSeconds) {
    this.#advanceFrame(deltaSeconds);
    this.#updatePose();
    const { rootPositions, prompt, attribution } = this.#blockQueue[0];
    this.#updateCamera(rootPositions[Math.floor(this.#frame)], deltaSeconds);
    setText("caption", prompt);
    setText("attribution", attribution);
    if (document.title !== prompt) document.title = prompt;
  }

  /**
   * Advance `#frame` by `deltaSeconds` and dequeue the completed blocks.
   * Playback is 10% faster while the queue is full, and is clamped to the last frame that has been received.
   */
  #advanceFrame(deltaSeconds) {
    const queue = this.#blockQueue;
    const playbackRate = queue.length >= MAX_QUEUED_BLOCKS ? 1.1 : 1;
    this.#frame += deltaSeconds * queue[0].fps * playbackRate;
    while (this.#frame >= queue[0].numFrames && queue.length > 1) this.#frame -= queue.shift().numFrames;
    if (queue.length === 1) this.#frame = Math.min(this.#frame, queue[0].numFrames - 1);
  }

  /** Interpolate the poses at `#frame`. The last frame of a block is interpolated with the first of the next block. */
  #updatePose() {
    const [block, nextBlock] = this.#blockQueue;
    const startFrame = Math.floor(this.#frame);
    const weight = this.#frame - startFrame;
    if (startFrame + 1 < block.numFrames) this.#viewer.setPose(block, startFrame, block, startFrame + 1, weight);
    else if (nextBlock) this.#viewer.setPose(block, startFrame, nextBlock, 0, weight);
    else this.#viewer.setPose(block, startFrame, block, startFrame, weight);
  }

  /**
   * Track the center of `rootPositions` (world frame, metres) at a height of 0.9 m, and scale the view with their
   * spread. People who are far apart get a viewport each. Positions are smoothed with a time constant of 1/3 s.
   */
  #updateCamera(rootPositions, deltaSeconds) {
    const smoothingFactor = 1 - Math.exp(-3 * deltaSeconds);
    this.#smoothedRoots = rootPositions.map((position, personIndex) => {
      const root = readVector3(position, 0).setY(0.9);
      const smoothedRoot = (this.#smoothedRoots?.[personIndex] ?? root).clone().lerp(root, smoothingFactor);
      return smoothedRoot.sub(root).clampLength(0, MAX_CAMERA_LAG).add(root);
    });
    const bounds = new THREE.Box3().setFromPoints(this.#smoothedRoots);
    const spread = bounds.getSize(new THREE.Vector3()).length();
    this.#isSplit = spread > (this.#isSplit ? MERGE_DISTANCE : SPLIT_DISTANCE);
    const framedSpread = this.#isSplit ? 0 : spread;
    const halfExtents = [1.3 + framedSpread / 2, 1.35 + framedSpread / 6];
    this.#viewer.setCameraTarget(bounds.getCenter(new THREE.Vector3()), halfExtents, this.#isSplit ? this.#smoothedRoots : []);
    getElement("panes").firstChild.textContent = this.#isSplit ? `Split view: ${spread.toFixed(0)} m apart` : "";
    getElement("panes").classList.toggle("is-split", this.#isSplit);
  }
}

await startViewer((viewer) => new StreamPlayer(viewer).startPlayback());
getElement("prompt-input").focus();

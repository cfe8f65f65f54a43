// Requests from a served page to its `LocalServer`.

const POLL_INTERVAL_MS = 400;
const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

/** This error carries the one-line message with which the server rejected a request. */
class RejectedRequestError extends Error {}

/** GET `path`, or POST `body`, a `Blob` or a JSON value. Return the response, or throw if it is not successful. */
async function sendRequest(path, body) {
  const options = body === undefined ? {} : { method: "POST", body: body instanceof Blob ? body : JSON.stringify(body) };
  const response = await fetch(path, options);
  if (!response.ok) throw new RejectedRequestError(await response.text());
  return response;
}

const requestJson = async (path, body) => (await sendRequest(path, body)).json();

/** POST `body` to `path`, and download the response under the file name that the server gives. */
async function requestDownload(path, body) {
  const response = await sendRequest(path, body);
  const [, fileName] = response.headers.get("Content-Disposition").match(/filename="(.*)"/);
  downloadBlob(await response.blob(), fileName);
}

/**
 * This class mirrors the server's `/state`, which all tabs share, and keeps retrying while the server is unreachable.
 * It polls at intervals, because long polls from a few tabs would exhaust the browser's six connections per host.
 */
class StatePoller {
  #onState;
  #latestRequestId = 0;

  /** `onState` receives each state, or null if the server is unreachable. */
  constructor(onState) {
    this.#onState = onState;
  }

  /** Fetch the state now. A response is discarded if a later request has started. */
  async refreshState() {
    const requestId = ++this.#latestRequestId;
    const state = await requestJson("state").catch(() => null);
    if (requestId === this.#latestRequestId) this.#onState(state);
  }

  /** Refresh the state until the page closes. */
  async pollState() {
    while (true) {
      await sleep(POLL_INTERVAL_MS);
      await this.refreshState();
    }
  }
}

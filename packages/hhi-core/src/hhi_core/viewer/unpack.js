// Decoding of the JSON payloads that page.py embeds in the page and that live.py serves.

const MAX_CACHED_ARRAYS = 64;

/** Decode base64 text and decompress the resulting zlib stream into an `ArrayBuffer`. */
async function decompressBase64(base64Text) {
  const compressedBytes = Uint8Array.from(atob(base64Text), (character) => character.charCodeAt(0));
  const decompressedStream = new Blob([compressedBytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(decompressedStream).arrayBuffer();
}

/**
 * Decode an array that packing.py encoded, and return it as a flat, row-major `Float32Array`.
 * `encodedDeltas` holds the column-major int32 deltas between consecutive rows, in units of `quantizationStep`.
 */
async function unpackArray({ numRows, quantizationStep, encodedDeltas }) {
  const deltas = new Int32Array(await decompressBase64(encodedDeltas));
  const values = new Float32Array(deltas.length);
  const numColumns = values.length / numRows;
  for (let column = 0; column < numColumns; column++) {
    let cumulativeSum = 0;
    for (let row = 0; row < numRows; row++) {
      cumulativeSum += deltas[column * numRows + row];
      values[row * numColumns + column] = cumulativeSum * quantizationStep;
    }
  }
  return values;
}

/** Return the decoded image element of the data URL `imageUrl`. */
async function decodeImage(imageUrl) {
  const image = createElement("img", { src: imageUrl });
  await image.decode();
  return image;
}

/**
 * Return a function from the id of a shared array to a promise of its decoded value. `readPackedArray` maps that id to
 * the packed array. Results are cached, because every block of a stream references the same mesh arrays.
 */
function createArrayLoader(readPackedArray) {
  const arrayCache = new Map();
  return (arrayId) => {
    if (arrayCache.size > MAX_CACHED_ARRAYS) arrayCache.clear();
    if (!arrayCache.has(arrayId)) arrayCache.set(arrayId, unpackPayload(readPackedArray(arrayId)));
    return arrayCache.get(arrayId);
  };
}

const loadEmbeddedArray = createArrayLoader(readEmbeddedJson);

/** Recursively replace the packed arrays and shared array references in `payload` with typed arrays, in place. */
async function unpackPayload(payload, loadArray = loadEmbeddedArray) {
  if (typeof payload !== "object" || payload === null) return payload;
  if ("sharedArrayId" in payload) return loadArray(payload.sharedArrayId);
  if ("imageUrl" in payload) return decodeImage(payload.imageUrl);
  if ("encodedDeltas" in payload) return unpackArray(payload);
  await Promise.all(Object.keys(payload).map(async (key) => (payload[key] = await unpackPayload(payload[key], loadArray))));
  return payload;
}

// The gateway's API, as any client sees it. Whatever goes wrong is thrown as an `ApiError`.

export class ApiError extends Error {
  constructor({ code, message, param, retryable, tape }, requestId) {
    super(message);
    Object.assign(this, { code, param, retryable, tape, requestId });
  }
}

// The path is relative, so the page also works under a proxy's prefix.
export async function api(path, key, options = {}) {
  if (/[^ -~]/.test(key.trim())) {
    throw new ApiError({ code: "invalid_api_key", message: "The API key is not printable ASCII." });
  }
  const headers = { "content-type": "application/json", ...options.headers };
  if (key.trim()) headers.authorization = `Bearer ${key.trim()}`;
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw cutOff(error, "The gateway does not answer. Is it still running?");
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  const unknown = { code: `http_${response.status}`, message: "The answer is not the gateway's." };
  throw new ApiError(error?.code ? error : unknown, response.headers.get("x-request-id"));
}

export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (;;) {
    const { value, error } = await reader.read().catch((error) => ({ error }));
    if (value === undefined) throw cutOff(error, "The stream broke off.");
    const lines = value.split("\n");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line.startsWith("data: [DONE]")) return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}

function cutOff(error, message) {
  const stopped = { code: "stopped", message: "You stopped this turn." };
  const lost = { code: "connection_lost", message };
  return new ApiError(error?.name === "AbortError" ? stopped : lost);
}

// Writes a request as a Python program. A JSON string is also a valid Python string.
import { CHAT, VIDEO } from "./tasks.js";

const quoted = JSON.stringify;

const DATA_URL = `
def data_url(name, kind):
    return f"data:{kind};base64," + base64.b64encode(Path(name).read_bytes()).decode()

`;

export function boto3Code(route, body, upstream) {
  const files = [];
  const literal = python(body, "", files);
  const region = upstream.region ? `, region_name=${quoted(upstream.region)}` : "";
  const component = upstream.component ? [`    InferenceComponentName=${quoted(upstream.component)},`] : [];
  const isSlow = route === VIDEO && !upstream.is_async;
  return [
    "import base64, json, boto3",
    "from pathlib import Path",
    "",
    `${files.length ? DATA_URL + "\n" : ""}body = ${literal}`,
    ...(isSlow ? ["# Beyond 60 s, use the jobs of /v1/videos, or an async endpoint."] : []),
    `reply = boto3.client("sagemaker-runtime"${region}).invoke_endpoint${upstream.is_async ? "_async" : ""}(`,
    `    EndpointName=${quoted(upstream.target.includes("://") ? "my-endpoint" : upstream.target)},`,
    ...component,
    '    ContentType="application/json",',
    `    CustomAttributes=${quoted(`route=${route}`)},`,
    "    Body=json.dumps(body),",
    ")",
    upstream.is_async ? 'print(reply["OutputLocation"])' : keeping(route),
  ].join("\n");
}

function keeping(route) {
  if (route === CHAT) return 'print(json.load(reply["Body"])["choices"][0]["message"]["content"])';
  if (route.includes("/images/")) {
    return 'image = json.load(reply["Body"])["data"][0]["b64_json"]\nPath("output.png").write_bytes(base64.b64decode(image))';
  }
  return `Path("output.${route === VIDEO ? "mp4" : "wav"}").write_bytes(reply["Body"].read())`;
}

function python(value, indent, files) {
  if (value instanceof File) {
    files.push(value);
    return `data_url(${quoted(value.name)}, ${quoted(value.type)})`;
  }
  if (typeof value !== "object") return quoted(value);
  const isList = Array.isArray(value);
  const [open, close] = isList ? "[]" : "{}";
  const items = Object.entries(value).map(
    ([name, item]) => (isList ? "" : `${quoted(name)}: `) + python(item, `${indent}    `, files),
  );
  const flat = open + items.join(", ") + close;
  if (flat.length < 60 && !flat.includes("\n")) return flat;
  return [open, ...items.map((item) => `${indent}    ${item},`), indent + close].join("\n");
}

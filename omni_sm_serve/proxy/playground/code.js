// Writes a request as a Python program that calls the proxy's target directly.
// Every text goes through `quoted`, as a JSON string is also a valid Python string.
import { filesIn } from "./files.js";
import { JPEG_QUALITY } from "./payload.js";
import { CHAT, VIDEO } from "./tasks.js";

const quoted = JSON.stringify;

const DATA_URL = `def data_url(name, kind):
    return f"data:{kind};base64," + base64.b64encode(Path(name).read_bytes()).decode()`;

const SHRUNK = `def shrunk(name, size, kind):
    image = ImageOps.exif_transpose(Image.open(name))
    image = image.convert("RGB" if kind == "jpeg" else "RGBA").resize(size)
    image.save(file := io.BytesIO(), kind, quality=${JPEG_QUALITY}, icc_profile=image.info.get("icc_profile"))
    return f"data:image/{kind};base64," + base64.b64encode(file.getvalue()).decode()`;

const JOB = `job = json.loads(invoke("/v1/videos", body))
while job["status"] != "completed":
    if job["status"] == "failed":
        raise SystemExit(job["error"]["message"])
    time.sleep(1)
    job = json.loads(invoke(f"/v1/videos/{job['id']}", {}, "GET"))
Path("output.mp4").write_bytes(invoke(f"/v1/videos/{job['id']}/content", {}, "GET"))`;

export function pythonCode(route, { body, shrunk }, upstream) {
  const isJob = route === VIDEO && !upstream.is_async;
  const files = filesIn(body);
  const readFile = (file) => {
    const copy = shrunk.find(({ name }) => name === file.name);
    if (!copy) return `data_url(${quoted(file.name)}, ${quoted(file.type)})`;
    return `shrunk(${quoted(file.name)}, (${copy.width}, ${copy.height}), ${quoted(file.type.split("/")[1])})`;
  };
  const invoke = invoking(upstream, isJob);
  const ending = isJob ? JOB : keeping(route, upstream);
  const functions = [invoke, files.length > shrunk.length && DATA_URL, shrunk.length && SHRUNK].filter(Boolean);
  const steps = [`body = ${literal(body, "", readFile)}`, ending];
  if (files.length) steps.unshift(`# Run this in the folder that holds your ${files.length > 1 ? "files" : "file"}.`);
  const imports = importsFor([...functions, ending].join("\n").replace(/"(\\.|[^"\\])*"/g, ""));
  return `${[imports, ...functions, steps.join("\n")].join("\n\n")}\n`;
}

function importsFor(code) {
  const modules = ["base64", "io", "json", "os", "time", "uuid", "boto3"];
  return [
    `import ${modules.filter((name) => new RegExp(`\\b${name}\\.`).test(code)).join(", ")}`,
    code.includes("Path(") && "from pathlib import Path",
    code.includes("urlopen(") && "from urllib.request import Request, urlopen",
    code.includes("Config(") && "from botocore.config import Config",
    code.includes("ImageOps.") && "from PIL import Image, ImageOps",
  ].filter(Boolean).join("\n");
}

// Returns the function `invoke`. A tenant's name needs no quoting, as the proxy has checked it.
function invoking(upstream, isJob) {
  const tenant = upstream.tenant ? `,tenant=${upstream.tenant}` : "";
  const attributes = `f"route={route}${isJob ? ",method={method}" : ""}${tenant}"`;
  const lines = upstream.isContainer ? toContainer(upstream, attributes) : toEndpoint(upstream, attributes, isJob);
  return [`def invoke(route, body${isJob ? ', method="POST"' : ""}):`, ...lines.filter(Boolean)].join("\n    ");
}

function toContainer({ target, has_api_key }, attributes) {
  const url = `${target.replace(/\/+$/, "").replace(/\/invocations$/, "")}/invocations`;
  return [
    "headers = {",
    '    "Content-Type": "application/json",',
    `    "X-Amzn-SageMaker-Custom-Attributes": ${attributes},`,
    has_api_key && '    "Authorization": "Bearer " + os.environ["SM_VLLM_API_KEY"],',
    "}",
    `request = Request(${quoted(url)}, json.dumps(body).encode(), headers)`,
    "return urlopen(request).read()",
  ];
}

function toEndpoint({ target, region, endpoint_url, component, is_async, s3_input }, attributes, isJob) {
  // A job's video may be over the limit for a whole reply.
  const [method, result] = is_async
    ? ["invoke_endpoint_async", 'reply["OutputLocation"]']
    : isJob
      ? ["invoke_endpoint_with_response_stream", 'b"".join(event["PayloadPart"]["Bytes"] for event in reply["Body"])']
      : ["invoke_endpoint", 'reply["Body"].read()'];
  return [
    ...(s3_input ? uploading(s3_input, region) : []),
    "runtime = boto3.client(",
    '    "sagemaker-runtime",',
    `    region_name=${quoted(region)},`,
    endpoint_url && `    endpoint_url=${quoted(endpoint_url)},`,
    "    # A retry after a time-out would generate twice.",
    '    config=Config(read_timeout=70, retries={"total_max_attempts": 1}),',
    ")",
    `reply = runtime.${method}(`,
    `    EndpointName=${quoted(target)},`,
    component && `    InferenceComponentName=${quoted(component)},`,
    '    ContentType="application/json",',
    `    CustomAttributes=${attributes},`,
    s3_input ? '    InputLocation=f"s3://{bucket}/{key}",' : "    Body=json.dumps(body),",
    ")",
    `return ${result}`,
  ];
}

function uploading(prefix, region) {
  const [bucket, ...folders] = prefix.replace(/^s3:\/\/|\/+$/g, "").split("/");
  return [
    `bucket, key = ${quoted(bucket)}, ${quoted(folders.map((name) => `${name}/`).join(""))} + uuid.uuid4().hex`,
    `s3 = boto3.client("s3", region_name=${quoted(region)})`,
    "s3.put_object(Bucket=bucket, Key=key, Body=json.dumps(body))",
  ];
}

function keeping(route, upstream) {
  const reply = `invoke(${quoted(route)}, body)`;
  if (upstream.is_async && !upstream.isContainer) return `print("The result will be at", ${reply})`;
  if (route === CHAT) return `print(json.loads(${reply})["choices"][0]["message"]["content"])`;
  if (!route.includes("/images/")) return `Path("output.${route === VIDEO ? "mp4" : "wav"}").write_bytes(${reply})`;
  return `image = json.loads(${reply})["data"][0]\nPath("output.png").write_bytes(base64.b64decode(image["b64_json"]))`;
}

function literal(value, indent, readFile) {
  if (value instanceof File) return readFile(value);
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return quoted(value);
  const isList = Array.isArray(value);
  const [open, close] = isList ? "[]" : "{}";
  const items = Object.entries(value).map(
    ([name, item]) => (isList ? "" : `${quoted(name)}: `) + literal(item, `${indent}    `, readFile),
  );
  const flat = open + items.join(", ") + close;
  if (flat.length < 60 && !flat.includes("\n")) return flat;
  return [open, ...items.map((item) => `${indent}    ${item},`), indent + close].join("\n");
}

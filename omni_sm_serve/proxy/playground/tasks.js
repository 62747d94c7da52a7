// Lists the tasks that the page can offer. A task or a field is shown only if the model's /openapi.json has it.
export const CHAT = "/v1/chat/completions";
export const SPEECH = "/v1/audio/speech";
export const VIDEO = "/v1/videos/sync";
export const VOICES = "/v1/audio/voices";

const RENDER = ["num_inference_steps", "guidance_scale", "seed"];

const TASKS = {
  "/v1/images/generations": { title: "Image", fields: ["prompt", "negative_prompt", "size", ...RENDER] },
  "/v1/images/edits": {
    title: "Edit",
    fields: ["prompt", "image", "mask_image", "negative_prompt", "size", ...RENDER],
  },
  [VIDEO]: {
    title: "Video",
    fields: ["prompt", "input_reference", "negative_prompt", "size", "num_frames", "fps", ...RENDER],
  },
  [SPEECH]: {
    title: "Speech",
    fields: ["input", "voice", "instructions", "language", "speed", "max_new_tokens", "seed"],
  },
  "/v1/audio/generate": { title: "Sound", fields: ["input", "negative_prompt", "audio_length", ...RENDER] },
  [CHAT]: { title: "Chat", fields: ["messages", "max_tokens", "temperature", "seed"] },
};

// The schema also lists routes that merely work, such as a video model's frames as images.
const kindOf = (route) => route.split("/").slice(2, route.includes("/audio/") ? 4 : 3).join("/");

export function tasksOf(document) {
  const main = document.info["x-main-route"];
  const savesVoices = Boolean(document.paths[VOICES]?.post);
  const tasks = Object.entries(TASKS).flatMap(([route, { title, fields }]) => {
    const schema = document.paths[route]?.post?.requestBody?.content["application/json"].schema.properties;
    if (!schema || (main && kindOf(route) !== kindOf(main))) return [];
    return [{ route, title, schema, savesVoices, fields: fields.filter((name) => name in schema) }];
  });
  return tasks.sort((a, b) => (b.route === main) - (a.route === main));
}

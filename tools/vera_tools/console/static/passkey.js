// Runs the WebAuthn ceremonies: signing in, registering a passkey, and signing a form with one.
// Each has two requests: POST to ACTION-options for the challenge, then POST the result to ACTION.

const CEREMONY_ERRORS = {
  InvalidStateError: "This device or password manager already has your passkey. Create the second one in another.",
  NotAllowedError: "The passkey was not used: the prompt was cancelled or timed out, or this device has no matching passkey.",
  SecurityError: "Passkeys do not work at this address. Open the exact link that vera printed.",
};

async function postFields(url, fields) {
  let response;
  try {
    response = await fetch(url, { method: "POST", body: fields, headers: { Accept: "application/json" } });
  } catch {
    throw new Error("The server is unreachable. Reload the page to see whether it received the request.");
  }
  const result = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(result.detail ?? `The server responded with HTTP ${response.status}.`);
  return result;
}

const decodeBase64url = (text) =>
  Uint8Array.from(atob(text.replaceAll("-", "+").replaceAll("_", "/")), (character) => character.charCodeAt(0));

const encodeBase64url = (buffer) =>
  btoa(String.fromCharCode(...new Uint8Array(buffer))).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");

const decodeDescriptors = (descriptors = []) => descriptors.map((item) => ({ ...item, id: decodeBase64url(item.id) }));

// `parseRequestOptionsFromJSON` and `toJSON` are missing before iOS 18.4, and in some password managers.
async function requestCredential(options) {
  const publicKey = { ...options, challenge: decodeBase64url(options.challenge) };
  const isRegistration = "user" in options;
  if (isRegistration) {
    publicKey.user = { ...options.user, id: decodeBase64url(options.user.id) };
    publicKey.excludeCredentials = decodeDescriptors(options.excludeCredentials);
  } else {
    publicKey.allowCredentials = decodeDescriptors(options.allowCredentials);
  }
  const credential = await navigator.credentials[isRegistration ? "create" : "get"]({ publicKey });
  const names = isRegistration ? ["clientDataJSON", "attestationObject"] : ["clientDataJSON", "authenticatorData", "signature"];
  const response = Object.fromEntries(names.map((name) => [name, encodeBase64url(credential.response[name])]));
  const id = encodeBase64url(credential.rawId);
  return { id, rawId: id, type: credential.type, response };
}

async function submitWithPasskey(form, submitter) {
  if (!window.PublicKeyCredential) throw new Error("This browser has no passkeys. Open the link in the system's browser.");
  const action = submitter?.getAttribute("formaction") ?? form.getAttribute("action");
  const fields = new URLSearchParams(new FormData(form, submitter));
  fields.set("origin", location.origin);
  const { options, fields: addedFields = {} } = await postFields(`${action}-options`, fields);
  for (const [name, value] of Object.entries(addedFields)) fields.set(name, value);
  fields.set("credential", JSON.stringify(await requestCredential(options)));
  const result = await postFields(action, fields);
  if (result.code) {
    // A phone may reload the tab while its owner reads the code to someone in another app.
    history.replaceState({ code: result.code }, "");
    showConfirmationCode(result.code);
  } else if (result.location) {
    location.assign(result.location);
  } else {
    location.reload();
  }
}

function showError(form, error) {
  const banner = document.createElement("p");
  banner.className = "banner bad passkey-error";
  banner.role = "alert";
  banner.textContent = CEREMONY_ERRORS[error.name] ?? error.message;
  form.append(banner);
}

function showConfirmationCode(code) {
  document.getElementById("enrollment").hidden = true;
  const groups = code.match(/.{4}/g).map((text) => Object.assign(document.createElement("span"), { textContent: text }));
  document.getElementById("confirmation-code").replaceChildren(...groups);
  const confirmation = document.getElementById("confirmation");
  confirmation.hidden = false;
  confirmation.focus();
}

// The token is in the URL's fragment, which reaches neither a proxy's log nor a link preview.
async function loadInvitation(form) {
  const token = location.hash.slice(1);
  form.elements.token.value = token;
  try {
    const invitation = await postFields("/invitation", new URLSearchParams({ token }));
    for (const element of document.querySelectorAll("[data-field]")) {
      element.textContent = invitation[element.dataset.field];
    }
    document.getElementById("invitation").hidden = false;
  } catch (error) {
    showError(form, error);
  }
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.closest("[data-passkey]")) return;
  event.preventDefault();
  if (form.ariaBusy === "true") return;
  form.querySelector(".passkey-error")?.remove();
  form.ariaBusy = "true";
  try {
    await submitWithPasskey(form, event.submitter);
  } catch (error) {
    showError(form, error);
  } finally {
    form.ariaBusy = null;
  }
});

const enrollmentForm = document.getElementById("enrollment");
if (enrollmentForm) {
  if (history.state?.code) showConfirmationCode(history.state.code);
  else loadInvitation(enrollmentForm);
  // A second link in the same tab differs only in its fragment.
  window.addEventListener("hashchange", () => location.reload());
}

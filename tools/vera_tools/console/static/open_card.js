// A notice's link has no secret. This adds the one that `console.js` stored for this origin.
const basePath = localStorage.getItem("basePath");
if (basePath) location.replace(`${basePath}decision${location.search}`);

// In a file of its own, since the page's policy allows no inline script.
"use strict";

SwaggerUIBundle({ url: "/openapi.json", dom_id: "#viewer", validatorUrl: null, deepLinking: true });

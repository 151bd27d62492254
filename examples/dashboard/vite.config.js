// The app calls /graphql on its own origin, so salesgraph needs no CORS setting.
export default {
  server: {
    host: "127.0.0.1",
    proxy: { "/graphql": { target: process.env.API ?? "http://127.0.0.1:8000", ws: true } },
  },
};

import { graphql } from "relay-runtime";

graphql`
  query ProjectsQuery($id: ID!) {
    initiative(id: $id) {
      ...Projects_initiative
    }
  }
`;

graphql`
  fragment Projects_initiative on Initiative
  @refetchable(queryName: "ProjectsPageQuery")
  @argumentDefinitions(first: { type: "Int", defaultValue: 1 }, after: { type: "String" }) {
    name
    value { amount currency }
    projects(first: $first, after: $after, orderBy: [NAME_ASC]) @connection(key: "Projects_projects") {
      edges { node { name dueDate } }
    }
  }
`;

//! Who may use what the script makes.

use crate::database::names::{LogNames, list, literal};
use crate::store::quote;

/// The role of `found_one.grantee`, as SQL names it.
pub(super) const GRANTEE: &str =
    "CASE found_one.grantee WHEN 0 THEN 'PUBLIC' ELSE found_one.grantee::regrole::text END";

/// What a node needs on each of the log's objects.
pub(in crate::database) fn readers_rights(
    names: &LogNames,
) -> [(&str, &'static [&'static str]); 4] {
    [
        (&names.version, &["SELECT"]),
        (&names.until, &["SELECT", "UPDATE"]),
        (&names.state, &["SELECT", "INSERT", "UPDATE"]),
        (&names.log, &["SELECT", "DELETE"]),
    ]
}

pub(super) fn set_rights(names: &LogNames, reader: &str) -> String {
    let (role, role_name) = (quote(reader), literal(reader));
    let (schema, schema_name) = (quote(&names.schema), literal(&names.schema));
    let mut steps = format!(
        "-- Default privileges may have opened the new objects to other roles.
FOR found_one IN
    SELECT 'TABLE ' || oid::regclass AS name, grantee FROM pg_class, aclexplode(relacl)
    WHERE oid = ANY (made) AND grantee <> relowner
    UNION SELECT 'FUNCTION ' || oid::regprocedure, grantee
    FROM pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner)))
    WHERE oid = ANY (made) AND grantee <> proowner
LOOP
    EXECUTE format('REVOKE ALL ON %s FROM %s', found_one.name, {GRANTEE});
END LOOP;
IF NOT has_schema_privilege({role_name}, {schema_name}, 'USAGE') THEN
    GRANT USAGE ON SCHEMA {schema} TO {role};
END IF;"
    );
    for (object, rights) in readers_rights(names) {
        let name = literal(object);
        let has = |right| format!("has_table_privilege({role_name}, {name}, '{right}')");
        let (has_all, rights) = (list(rights, has), rights.join(", "));
        steps += &format!(
            "\nIF false IN ({has_all}) THEN\n    GRANT {rights} ON {object} TO {role};\nEND IF;"
        );
    }
    steps
}

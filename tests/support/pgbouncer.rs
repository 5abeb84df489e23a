//! A private PgBouncer.

use super::postgres::unprivileged;
use super::process::Process;

/// In transaction mode, where `LISTEN` hears nothing and prepared statements get lost.
pub fn before(database: &Process) -> Process {
    before_port(database.port)
}

pub fn before_port(database: u16) -> Process {
    Process::start("KILL", |folder, port| {
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={database} user=postgres\n[pgbouncer]\n\
             listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = any\npool_mode = transaction\nmax_client_conn = 200\n\
             server_login_retry = 0.2\n",
        );
        std::fs::write(folder.join("pgbouncer.ini"), settings).unwrap();
        let mut command = unprivileged("pgbouncer", folder);
        // Debian keeps it off an ordinary user's path.
        command
            .env("PATH", std::env::var("PATH").unwrap_or_default() + ":/usr/sbin")
            .arg("pgbouncer.ini");
        command
    })
}

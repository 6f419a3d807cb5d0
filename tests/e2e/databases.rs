//! Databases as people have them: behind a pooler, or with a user of few rights.

use crate::support::*;

async fn refusal(stack: &Stack, url: &str) -> String {
    let controller = stack.controller(&["--database-url", url]);
    assert_eq!(controller.exited().await.code(), Some(1));
    controller.log()
}

#[tokio::test]
async fn stock_pgbouncer_in_session_mode_serves_jobs_and_a_failover() {
    let stack = Stack::start(BINARY).await;
    let pooler = stack.pooler("session").await;
    let through_pooler = ["--database-url", &pooler.url];
    let w = World { controller: stack.install_with(|command| _ = command.args(through_pooler)).await, stack };
    w.add_pool(pool("p", 9100, 9101)).await;
    w.lease("throughout", "p").await;
    let second = w.stack.controller(&through_pooler);
    until("a stand-by", async || second.log().contains("standing by").then_some(())).await;
    w.controller.kill();
    w.run_job("after", "p").await;
    w.release("throughout").await;
    w.prints(&["history", "--database-url", &pooler.url], 0, &["throughout"]).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn transaction_pooling_is_refused_by_name() {
    let stack = Stack::start(BINARY).await;
    for mode in ["transaction", "statement", "transaction\nserver_round_robin = 1\nmin_pool_size = 2"] {
        let pooler = stack.pooler(mode).await;
        assert_contains(&refusal(&stack, &pooler.url).await, &["transaction pooling", "pool_mode to session"]);
    }
    let untouched = sqlx::query_scalar::<_, bool>("SELECT to_regnamespace('sandpool') IS NULL");
    assert!(untouched.fetch_one(&stack.db).await.unwrap());
}

#[tokio::test]
async fn the_grants_that_a_user_lacks_are_named_and_are_enough() {
    let stack = Stack::start(BINARY).await;
    // PostgreSQL 14 lets everyone create there.
    let create = "CREATE USER tenant PASSWORD 'secret'; REVOKE CREATE ON SCHEMA public FROM PUBLIC";
    sqlx::raw_sql(create).execute(&stack.db).await.unwrap();
    let url = format!("postgres://tenant:secret@{}", stack.database_url.split_once('@').unwrap().1);
    let grants = ["GRANT CREATE ON DATABASE sandpool TO tenant;", "GRANT USAGE, CREATE ON SCHEMA public TO tenant;"];
    for (granted, grant) in grants.into_iter().enumerate() {
        assert_contains(&refusal(&stack, &url).await, &[&format!("run: {}", grants[granted..].join(" "))]);
        assert_contains(include_str!("../../docs/install.md"), &[&grant.replace("tenant", "sandpool")]);
        sqlx::raw_sql(grant).execute(&stack.db).await.unwrap();
    }
    let w = World { controller: stack.install_with(|command| _ = command.args(["--database-url", &url])).await, stack };
    w.add_pool(pool("p", 9100, 9101)).await;
    w.run_job("j", "p").await;
}

#[tokio::test]
async fn a_url_cannot_turn_off_the_check_of_the_servers_certificate() {
    let stack = Stack::start(BINARY).await;
    let (own, stranger) = (stack.enable_postgres_tls().await, stack.dir.join("stranger.crt"));
    std::fs::write(&stranger, stack.proxmox.ca_pem()).unwrap();
    // The chart sets these two variables for database.external.tlsSecretName.
    for (variable, mode) in [("verify-full", "require"), ("verify-full", "disable"), ("prefer", "require")] {
        for (authority, expected) in [(&stranger, "certificate"), (&own, "no controller has ever run on it")] {
            let mut history = stack.command(BINARY);
            history.args(["history", "--database-url", &format!("{}?sslmode={mode}", stack.database_url)]);
            let output = history.env("PGSSLMODE", variable).env("PGSSLROOTCERT", authority).output().await.unwrap();
            assert_contains(&String::from_utf8_lossy(&output.stderr), &[expected]);
        }
    }
}

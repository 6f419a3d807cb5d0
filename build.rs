//! `sqlx::migrate!` embeds the migrations, and cargo cannot see that by itself.

fn main() {
    println!("cargo:rerun-if-changed=migrations");
}

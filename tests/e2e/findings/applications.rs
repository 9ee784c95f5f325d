//! Tomcat with HikariCP, Django under gunicorn, Express, PHP-FPM behind nginx, and Sinatra under Puma, each with a fault
//! and beside a twin without it.

use super::site::*;
use crate::support::*;

const JARS: [&str; 5] = ["tomcat10-embed-core", "tomcat10-annotations-api", "HikariCP", "slf4j-api", "postgresql"];

#[test]
fn undersized_pools_slow_queries_locks_and_blocking_calls_are_found_in_the_applications_own_code() {
    let jars = JARS.map(|name| format!("/usr/share/java/{name}.jar"));
    let modules = prepared("express/node_modules");
    needs!("root", "/usr/bin/gunicorn", "/usr/lib/postgresql", &jars[0], &jars[2], &modules, &node());
    needs!("nginx", "/etc/php", "puma");
    let (scene, tools) = (Scene::new(), prepared("runtimes/openjdk-debian/bin").display().to_string());
    let [sources, servers] = ["applications", "shop/servers"].map(|name| workload(name).display().to_string());
    let path = format!("-cp .:{}", jars.join(":"));
    scene.run(&format!("cp '{sources}'/* '{servers}' . && {tools}/javac {path} Orders.java")).ok();
    scene.run(&format!("ln -s '{}' .", modules.display())).ok();
    let mut site = Site::new(scene);
    site.serve("database", "./servers postgres 8000");
    site.await_port(8000);
    for (prefix, port, connections) in [("", 8001, 2), ("healthy-", 8011, 10)] {
        site.serve(&format!("{prefix}orders"), &format!("{tools}/java {path} Orders {port} 8000 {connections}"));
        let gunicorn = format!("gunicorn --workers 4 --bind 127.0.0.1:{} reports:application", port + 1);
        site.serve(&format!("{prefix}reports"), &format!("env DATABASE_PORT=8000 {gunicorn}"));
        site.serve(&format!("{prefix}accounts"), &format!("{} accounts.js {}", node(), port + 2));
        site.serve(&format!("{prefix}catalog"), &format!("./servers fpm {}", port + 3));
        site.serve(&format!("healthy-gateway-{port}"), &format!("./servers gateway {} $PWD/catalog.php", port + 3));
        site.serve(
            &format!("{prefix}checkout"),
            &format!("puma -q -t 6:6 -b tcp://127.0.0.1:{} checkout.ru", port + 4),
        );
        (port..port + 5).for_each(|port| site.await_port(port));
    }
    let faulty = ["8001/200,8,0", "8002/300,3,0", "8003/300,1,300", "8004/100,4,0", "8005/100,4,0"];
    let light = ["8011/2,4,200", "8012/2,4,200", "8013/2,1,500", "8014/2,2,500", "8015/2,2,500"];
    let loads = Vec::from_iter(faulty.into_iter().chain(light).map(String::from));
    let (_load, agent) = (site.http_load(&loads), site.start_agent());
    let found = findings(&agent, [after_windows(&site, 1), after_windows(&site, 2)]);
    let expected = [
        (
            "orders",
            "lock",
            "Orders.findOrder",
            "The lock's holder waits for a network peer in `Orders.runQuery` (Orders.java:",
            6.0,
        ),
        ("reports", "network", "sales_report", "The service `database` ends the wait", 3.0),
        ("accounts", "child", "checkPassword", "block an event loop", 0.5),
        ("catalog", "lock", "reserveStock", "`writeAuditLog` (catalog.php:", 3.0),
        ("checkout", "lock", "Checkout#charge_card", "`Checkout#call_bank` (checkout.ru:", 3.0),
    ];
    let mismatch = |(service, reason, function, words, average)| {
        Expected { service, reason, function, words, average: Some(average) }.mismatch(&found, 0.2)
    };
    let mut wrong = false_alarms(&found, |service| service.starts_with("healthy-"));
    wrong.extend(expected.into_iter().filter_map(mismatch));
    assert!(wrong.is_empty(), "{}\n{}", wrong.join("\n"), site.scene.table(&agent.url));
}
